# @package _global_
# Dreamer V3 with Plan2Explore's bonus explores MountainCar-v0, and ignores its reward
defaults:
  - dreamer
  - _self_

env:
  id: MountainCar-v0
  action_repeat: 4
model:
  _target_: examples.plan2explore.Plan2Explore
  members: 5
  bonus_weight: 100.0
  task_weight: 0.0
  reward_weight: 0.0  # with a task_weight, raise this to 1, so that the model learns the task's reward
