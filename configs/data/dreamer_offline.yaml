defaults:
  - offline
  - _self_

_target_: voltrl.algorithms.dreamer.DreamerOfflineDataModule
batch_size: 16
length: 64
