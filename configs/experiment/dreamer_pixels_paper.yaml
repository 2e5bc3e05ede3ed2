# @package _global_
# DreamerV3 with the published settings for pixels, on dm_control's walker-walk
defaults:
  - dreamer_paper
  - _self_

env:
  obs: pixels
model:
  size: 200m
data:
  train_ratio: 256.0
