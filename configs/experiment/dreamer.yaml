# @package _global_
# DreamerV3, small, on CartPole-v1
defaults:
  - override /model: dreamer
  - override /data: dreamer
  - override /callbacks: dreamer

env:
  id: CartPole-v1
trainer:
  max_steps: 4000
model:
  size: 1m
  state_size: 128
  latents: 16
  lr: 1.0e-3
  lr_warmup: 100
data:
  num_envs: 4
  length: 16
  train_ratio: 64.0
  capacity: 100000
  eval_every: 1000
