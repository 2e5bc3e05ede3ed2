# @package _global_
# DreamerV3 with the published settings for state, on dm_control's walker-walk
defaults:
  - override /model: dreamer
  - override /data: dreamer
  - override /callbacks: dreamer

env:
  id: dmc/walker-walk
  action_repeat: 1
env_steps: 1100000
model:
  size: 1m
data:
  train_ratio: 1024.0
  capacity: 1102000  # all of the run
