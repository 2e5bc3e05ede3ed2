# @package _global_
# DreamerV3, small, on CartPole-v1
defaults:
  - override /model: dreamer
  - override /data: dreamer
  - override /callbacks: dreamer

env:
  id: CartPole-v1
trainer:
  max_steps: 3000
model:
  size: 1m
  state_size: 128
  latents: 16
  discount: 0.99
  # A few small state values are worth less than the usual price of a nat, and would be left out of z.
  free_nats: 0.1
  reconstruction_weight: 10.0
  representation_weight: 0.03
  continuation_weight: 10.0  # the reward is constant, so the rare endings are all that there is to learn from
  entropy_weight: 5.0e-3
  target_rate: 0.05
  lr: 4.0e-4
  lr_warmup: 100
  lr_decay: true
data:
  num_envs: 4
  length: 16
  train_ratio: 8.0
  capacity: 100000
  eval_every: 500
