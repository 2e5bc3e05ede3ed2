# @package _global_
# DreamerV3, small, from 32×32 pixels on dm_control's cartpole-swingup
defaults:
  - dreamer
  - _self_

env:
  id: dmc/cartpole-swingup
  action_repeat: 4
  obs: pixels
  image_size: 32
  kwargs:
    fast_rendering: true
trainer:
  max_steps: 6000
model:
  discount: 0.99
