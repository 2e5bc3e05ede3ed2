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
  max_steps: 12000
model:
  # Small images give little to reconstruct, so a nat must be cheaper.
  kl_weight: 0.03
  free_nats: 0.5
  horizon: 10
  actor_lr: 2.0e-4
  exploration_std: 0.5
optimizers:
  model:
    schedule: cosine
  # An actor that follows the untrained model drives the cart out of the picture, so it starts slowly.
  actor:
    schedule: constant
    warmup_fraction: 0.25
data:
  warmup_steps: 5000
  # A window starts from its stored state, as in V3, because 16 steps may never show the cart.
  replay_context: true
