defaults:
  - encoding
  - _self_

_target_: voltrl.algorithms.sac.SAC
width: 256
layers: 2
lr: 3.0e-4
discount: 0.99
target_rate: 0.005
target_every: 1
initial_temperature: 0.1
random_shift: null  # of images, in pixels; null is 1/21 of their side
