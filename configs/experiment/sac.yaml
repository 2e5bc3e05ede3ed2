# @package _global_
# SAC on Pendulum-v1
defaults:
  - override /model: sac
  - override /data: sac

env:
  id: Pendulum-v1
env_steps: 12000
model:
  width: 128
  lr: 1.0e-3
