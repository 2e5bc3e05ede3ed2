"""Network blocks and optimisers."""

from voltrl.nn.laprop import LaProp
from voltrl.nn.linear import Float32Linear
from voltrl.nn.target import Target

__all__ = ["Float32Linear", "LaProp", "Target"]
