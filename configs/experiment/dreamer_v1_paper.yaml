# @package _global_
# DreamerV1 with the reference's settings, from pixels on dm_control's pendulum-swingup
defaults:
  - override /model: dreamer_v1
  - override /data: dreamer_v1
  - override /callbacks: dreamer

env:
  id: dmc/pendulum-swingup
  obs: pixels
env_steps: 1000000
callbacks:
  dreams:
    horizon: 40
