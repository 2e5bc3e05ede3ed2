# @package _global_
# GAC at full size, from one demonstration of dm_control's ball_in_cup-catch
defaults:
  - override /model: gac
  - override /data: gac
  - override /callbacks: gac

env:
  id: dmc/ball_in_cup-catch
  action_repeat: 1
env_steps: 8000000
model:
  width: 1024
  lr: 1.0e-4
  target_every: 2
  initial_temperature: 0.01
  reward_stop: 1994999  # step 2,000,000, with the warm-up's
data:
  dataset: cup-catch-expert-local
  num_episodes: 1
  select: random
  warmup_steps: 5000
  capacity: 10000000
  batch_size: 1024
  eval_every: 20000
callbacks:
  evaluation:
    episodes: 5
