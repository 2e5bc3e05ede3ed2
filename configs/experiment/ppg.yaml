# @package _global_
# PPG, small, on 8 levels of Procgen's coinrun
defaults:
  - dcpg
  - override /model: ppg
  - override /data: ppg
  - _self_
