# @package _global_
# DreamerV1, small, from 32×32 pixels on dm_control's cartpole-swingup
defaults:
  - dreamer_v1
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
  # Small images give little to reconstruct, so a nat must be cheaper.
  kl_weight: 0.1
  free_nats: 0.5
  actor_lr: 1.0e-4
  exploration_std: 0.3
data:
  warmup_steps: 5000
