"""Q-Transformer: one network, trained by Q-learning or by behaviour cloning."""

from voltrl.algorithms.qtransformer.data import QTransformerDataModule, QTransformerOnlineDataModule
from voltrl.algorithms.qtransformer.module import QTransformer, QTransformerBC

__all__ = ["QTransformer", "QTransformerBC", "QTransformerDataModule", "QTransformerOnlineDataModule"]
