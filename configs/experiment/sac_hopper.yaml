# @package _global_
# SAC on Hopper-v4, stopped at a third of an expert's return: the policy behind hopper-medium-local
defaults:
  - sac
  - _self_

env:
  id: Hopper-v4
env_steps: 85000
data:
  warmup_steps: 5000
  eval_every: 5000
