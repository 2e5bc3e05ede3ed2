# @package _global_
# DAAC, small, on 8 levels of Procgen's coinrun
defaults:
  - ppo
  - override /model: daac
  - override /data: daac
  - _self_

data:
  aux_epochs: 2
