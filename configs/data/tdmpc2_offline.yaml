defaults:
  - /reading/default@_here_
  - _self_

_target_: voltrl.algorithms.tdmpc2.TDMPC2OfflineDataModule
dataset: ???  # a name, a path, or a list of them
batch_size: 1024
eval_every: 50000  # updates
