# @package _global_
# DreamerV3, small, with no simulator: a world model from random Pendulum steps that are generated locally
defaults:
  - override /model: dreamer
  - override /data: dreamer_offline
  - override /callbacks: dreamer

env:
  id: null
trainer:
  max_steps: 2000
model:
  size: 1m
  state_size: 128
  latents: 16
  discount: 0.99
  # A few small state values are worth less than the usual price of a nat, and would be left out of z.
  free_nats: 0.1
  reconstruction_weight: 10.0
  representation_weight: 0.03
  target_rate: 0.05
  lr: 4.0e-4
  lr_warmup: 100
  lr_decay: true
data:
  dataset: pendulum-random-local
  length: 16
  eval_every: 500
