# @package _global_
# PPO makes the quadruped Go1 follow a joystick. See docs/how-to/robots.md.
defaults:
  - ppo_robot
  - _self_

env:
  id: envpool/Go1JoystickFlatTerrain-v1
  kwargs:  # the task has 1, 0.5 and 0.25, with which the robot only stands in a run of this length
    tracking_lin_vel_scale: 5.0
    tracking_ang_vel_scale: 2.5
    tracking_sigma: 0.5
env_steps: 6144000  # 1,000 rollouts
model:
  initial_std: 0.25  # more noise throws the robot over, and the task clips its reward at zero
  discount: 0.97
  gae_lambda: 0.9
  target_kl: 0.02
data:
  num_envs: 32  # EnvPool takes 66 MB for each copy
  length: 192
  eval_rollouts: 200
