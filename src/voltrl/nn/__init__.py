"""Network blocks and optimisers."""

from voltrl.nn.laprop import LaProp
from voltrl.nn.linear import Float32Linear
from voltrl.nn.perceptrons import Critics, mlp
from voltrl.nn.standardizer import Standardizer
from voltrl.nn.target import Target

__all__ = ["Critics", "Float32Linear", "LaProp", "Standardizer", "Target", "mlp"]
