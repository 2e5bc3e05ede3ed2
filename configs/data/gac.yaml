defaults:
  - mixed
  - _self_

_target_: voltrl.algorithms.gac.GACDataModule
dataset: pendulum-expert-local  # the demonstrations
