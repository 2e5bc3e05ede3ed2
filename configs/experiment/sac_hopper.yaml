# @package _global_
# SAC on Hopper-v4, stopped halfway: the policy behind hopper-medium-local
defaults:
  - sac
  - _self_

env:
  id: Hopper-v4
env_steps: 100000
data:
  warmup_steps: 5000
  eval_every: 5000
