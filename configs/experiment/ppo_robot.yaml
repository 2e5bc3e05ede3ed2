# @package _global_
# PPO with rsl_rl's settings, for a simulator with many copies: a cheetah runs. See docs/how-to/robots.md.
defaults:
  - override /model: ppo
  - override /data: ppo

env:
  id: envpool/HalfCheetah-v4
env_steps: 1536000  # 250 rollouts
model:
  width: 128
  layers: 3
  activation: elu
  initial_std: 1.0
  discount: 0.99
  entropy_weight: 0.005
  lr: 1.0e-3
  target_kl: 0.01
  max_grad_norm: 1.0
  value_weight: 2.0  # our value loss is half the squared error, and rsl_rl's is all of it
  normalize_rewards: false
  normalize_observations: true
  greedy: true
data:
  num_envs: 256
  length: 24
  epochs: 5
  batch_size: 1536  # a quarter of a rollout
  eval_rollouts: 50
