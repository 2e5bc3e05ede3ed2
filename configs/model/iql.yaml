defaults:
  - encoding
  - _self_

_target_: voltrl.algorithms.iql.IQL
width: 256
layers: 2
lr: 3.0e-4
discount: 0.99
expectile: 0.7
inverse_temperature: 3.0
reward_scale: null  # null puts the dataset's best and worst episode 1,000 apart
reward_shift: 0.0
target_rate: 0.005
actor_lr_decay: true
actor_dropout: 0.0
standardize: true  # scales states by the dataset's mean and deviation
random_shift: null  # of images, in pixels; null is 1/21 of their side
