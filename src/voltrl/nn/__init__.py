"""Network blocks and optimisers."""

from voltrl.nn.laprop import LaProp
from voltrl.nn.layers import Critics, Float32Linear, Standardizer, mlp, orthogonal_linear
from voltrl.nn.moments import Moments
from voltrl.nn.target import Target
from voltrl.nn.xqc import CategoricalCritics, NormalizedMLP, RewardScale, onto_atoms

__all__ = [
    "CategoricalCritics",
    "Critics",
    "Float32Linear",
    "LaProp",
    "Moments",
    "NormalizedMLP",
    "RewardScale",
    "Standardizer",
    "Target",
    "mlp",
    "onto_atoms",
    "orthogonal_linear",
]
