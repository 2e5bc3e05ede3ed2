"""Network blocks that several algorithms use."""

from voltrl.nn.linear import Float32Linear
from voltrl.nn.target import Target

__all__ = ["Float32Linear", "Target"]
