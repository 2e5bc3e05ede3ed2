"""These networks turn any observation into features."""

from voltrl.encoders.algorithm import EncoderAlgorithm
from voltrl.encoders.encoding import Encoding
from voltrl.encoders.observation import ObservationEncoder, StandardizedEncoder

__all__ = ["EncoderAlgorithm", "Encoding", "ObservationEncoder", "StandardizedEncoder"]
