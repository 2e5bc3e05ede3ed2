# @package _global_
# DreamerV3, small, on CartPole-v1
defaults:
  - override /model: dreamer
  - override /data: dreamer
  - override /callbacks: dreamer

env:
  id: CartPole-v1
trainer:
  max_steps: 2000
model:
  size: 1m
  state_size: 128
  latents: 16
  discount: 0.99
  # A few small state values are worth less than the usual price of a nat, and would be left out of z.
  free_nats: 0.1
  representation_weight: 0.01
  entropy_weight: 3.0e-3
  lr: 1.0e-3
  lr_warmup: 100
  lr_decay: true
data:
  num_envs: 4
  length: 16
  train_ratio: 8.0
  capacity: 100000
  eval_every: 500
