defaults:
  - mixed
  - _self_

_target_: voltrl.algorithms.gac.GACDataModule
dataset: pendulum-expert-local  # the demonstrations
allow_terminations: false  # in a task that terminates, the learned reward pays for survival alone
