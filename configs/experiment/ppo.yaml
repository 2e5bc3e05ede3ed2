# @package _global_
# PPO, small, on 8 levels of Procgen's coinrun
defaults:
  - override /model: ppo
  - override /data: ppo
  - override /callbacks: ppo

env:
  id: procgen/coinrun
  num_levels: ${for_env:procgen/*,8}
env_steps: 589824  # 288 rollouts
model:
  encoder: conv
  discount: 0.99
data:
  num_envs: 32
  length: 64
  batch_size: 128
