# @package _global_
# TD-MPC2 for any dm_control task, in minutes on one core. See docs/results.md.
defaults:
  - override /model: tdmpc2_small
  - override /data: tdmpc2

mpc: true
env:
  id: dmc/walker-walk
  frame_stack: ${for_pixels:3}
env_steps: 100000
model:
  encoder_width: 128
  latent_size: 64
  lr: 3.0e-3
  lr_decay: true
  target_rate: 0.04
  # These two are not the paper's.
  cloning_weight: 0.01
  normalize_observations: true
data:
  num_envs: 4
  warmup_steps: 2000
  warmup_updates: 1000
  updates_per_step: 0.5
  batch_size: 128
  eval_every: 6250
