# @package _global_
# PPO with rsl_rl's settings, for a simulator with many copies: Go1 follows a joystick. See docs/how-to/robots.md.
defaults:
  - override /model: ppo
  - override /data: ppo

env:
  id: envpool/Go1JoystickFlatTerrain-v1
env_steps: 24576000  # 8,000 rollouts
model:
  width: 128
  layers: 3
  activation: elu
  initial_std: 0.5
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
  num_envs: 32  # EnvPool takes 66 MB for each copy of Go1
  length: 96
  epochs: 5
  batch_size: 768  # a quarter of a rollout
  eval_rollouts: 400
