# @package _global_
# GAC learns a reward, and a policy for it, from ten demonstrations of Pendulum-v1
defaults:
  - override /model: gac
  - override /data: gac
  - override /callbacks: gac

env:
  id: Pendulum-v1
env_steps: 11000
model:
  width: 96
  lr: 1.0e-3
  discount: 0.98
  target_rate: 0.03  # G sees one step further ahead for each 1/rate updates
  reward_width: 32
  reward_lr: 3.0e-4
  reward_every: 10
  reward_stop: 7500
data:
  batch_size: 128
  eval_every: 2500
