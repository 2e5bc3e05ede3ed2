"""These networks turn any observation into features."""

from voltrl.encoders.algorithm import ActorCriticAlgorithm, EncoderAlgorithm
from voltrl.encoders.encoding import Encoding
from voltrl.encoders.observation import ObservationEncoder, StandardizedEncoder

__all__ = ["ActorCriticAlgorithm", "EncoderAlgorithm", "Encoding", "ObservationEncoder", "StandardizedEncoder"]
