# @package _global_
# TD-MPC2, small, online on dm_control's cartpole-swingup
defaults:
  - override /model: tdmpc2_small
  - override /data: tdmpc2

mpc: true
env:
  id: dmc/cartpole-swingup
  frame_stack: 3
env_steps: 32000
data:
  num_envs: 4
  capacity: 100000
  batch_size: 128
  eval_every: 8000
