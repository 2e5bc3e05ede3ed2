"""These networks turn any observation into features."""

from voltrl.encoders.algorithm import EncoderAlgorithm
from voltrl.encoders.observation import ObservationEncoder
from voltrl.encoders.settings import Encoding

__all__ = ["EncoderAlgorithm", "Encoding", "ObservationEncoder"]
