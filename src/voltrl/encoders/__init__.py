"""These networks turn any observation into features."""

from voltrl.encoders.algorithm import NO_IMAGE, ActorCriticAlgorithm, EncoderAlgorithm
from voltrl.encoders.convolutions import NatureConv, Shape, as_floats, channels_last, convolution, random_shift
from voltrl.encoders.encoding import Encoding
from voltrl.encoders.foreign import Foreign
from voltrl.encoders.observation import Inputs, ObservationEncoder, StandardizedEncoder, Standardizing

__all__ = [
    "NO_IMAGE",
    "ActorCriticAlgorithm",
    "EncoderAlgorithm",
    "Encoding",
    "Foreign",
    "Inputs",
    "NatureConv",
    "ObservationEncoder",
    "Shape",
    "StandardizedEncoder",
    "Standardizing",
    "as_floats",
    "channels_last",
    "convolution",
    "random_shift",
]
