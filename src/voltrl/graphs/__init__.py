"""This package turns a Python function of tensors into compiled graphs. It knows nothing of RL or of Lightning.

A `GraphedFunction` records one call as a `Tape` of torch's operations, and has a backend compile the tape. It also
notes all that Python decided on the way, and records again when any of that changes.
"""
