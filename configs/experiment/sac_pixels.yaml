# @package _global_
# SAC from a camera and joints, with DrQ-v2's random shifts, on a reaching task whose goal only the camera shows
defaults:
  - override /model: sac
  - override /data: sac

env:
  id: voltrl/Reach-v0
env_steps: 7000
model:
  width: 128
  lr: 1.0e-3
  discount: 0.9
data:
  batch_size: 64
  capacity: 100000
