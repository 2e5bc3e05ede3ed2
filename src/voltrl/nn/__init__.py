"""Network blocks and optimisers."""

from voltrl.nn.laprop import LaProp
from voltrl.nn.layers import Critics, Float32Linear, Standardizer, mlp
from voltrl.nn.target import Target

__all__ = ["Critics", "Float32Linear", "LaProp", "Standardizer", "Target", "mlp"]
