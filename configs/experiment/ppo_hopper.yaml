# @package _global_
# PPO from state, on Hopper-v4
defaults:
  - override /model: ppo
  - override /data: ppo
  - override /callbacks: ppo

env:
  id: Hopper-v4
env_steps: 204800  # 100 rollouts
model:
  width: 64
  discount: 0.99
  entropy_weight: 0.0
  lr: 3.0e-4
  value_weight: 1.0
  value_clip: null
  normalize_observations: true
  greedy: true
data:
  num_envs: 16
  length: 128
  epochs: 10
  batch_size: 128
  eval_rollouts: 20
callbacks:
  evaluation:
    episodes: 10
