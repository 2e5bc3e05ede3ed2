# @package _global_
# RLPD (Ball et al., 2023): SAC with many LayerNorm critics, and half of each batch from a dataset
defaults:
  - override /model: sac
  - override /data: mixed

env_steps: 600
model:
  width: 64
  lr: 3.0e-3
  target_rate: 0.02
  critic: layer_norm
  critics: 10
  critic_subset: 2
  entropy_per_action: -0.5
  actor_every: 4  # once for each step
data:
  dataset: pendulum-random-local
  warmup_steps: 200
  updates_per_step: 4
  batch_size: 128
  eval_every: 400
