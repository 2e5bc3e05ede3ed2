defaults:
  - offline
  - _self_

_target_: voltrl.algorithms.qtransformer.QTransformerDataModule
dataset: hopper-medium-local
