# @package _global_
# DreamerV3, small, from 32×32 pixels on dm_control's cartpole-swingup
defaults:
  - override /model: dreamer
  - override /data: dreamer
  - override /callbacks: dreamer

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
  size: 1m
  state_size: 128
  latents: 16
  discount: 0.99
  lr: 1.0e-3
  lr_warmup: 100
data:
  num_envs: 4
  length: 16
  train_ratio: 64.0
  capacity: 100000
  eval_every: 1000
