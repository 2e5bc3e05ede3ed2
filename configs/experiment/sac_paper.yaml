# @package _global_
# SAC with the settings of denisyarats/pytorch_sac, on Hopper-v4
defaults:
  - override /model: sac
  - override /data: sac

env:
  id: Hopper-v4
env_steps: 1000000
model:
  width: 1024
  lr: 1.0e-4
  target_every: 2
data:
  warmup_steps: 5000
  batch_size: 1024
  eval_every: 10000
