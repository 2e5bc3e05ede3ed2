# @package _global_
# GAC from one demonstration of dm_control's ball_in_cup-catch, in minutes on one core. See docs/results.md.
defaults:
  - override /model: gac
  - override /data: gac
  - override /callbacks: gac

env:
  id: dmc/ball_in_cup-catch
  action_repeat: 1
env_steps: 240000
model:
  width: 96
  lr: 1.0e-3
  discount: 0.99
  target_rate: 0.02
  reward_width: 16
  reward_lr: 1.0e-4
  reward_every: 10
  critic: layer_norm  # the paper's is plain
optimizers:
  all:
    schedule: cosine
data:
  dataset: cup-catch-expert-local
  num_episodes: 1
  select: random
  num_envs: 16
  updates_per_step: 0.25
  warmup_steps: 8000
  capacity: 1000000
  batch_size: 128
  eval_every: 8000
