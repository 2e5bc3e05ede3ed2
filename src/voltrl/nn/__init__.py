"""Network blocks that several algorithms use."""

from voltrl.nn.target import Target

__all__ = ["Target"]
