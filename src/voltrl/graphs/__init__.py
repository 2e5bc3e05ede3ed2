"""This package turns a Python function of tensors into compiled graphs. It knows nothing of RL or of Lightning.

A `Probe` makes one real call, to learn that the function only computes, and what it can reach. A `Recording` writes its
operations onto a `Tape`, which a backend compiles. The `Graph` holds until anything within that reach changes.
"""
