defaults:
  - mixed
  - _self_

_target_: voltrl.algorithms.qtransformer.QTransformerOnlineDataModule
dataset: hopper-medium-local
batch_size: 128
