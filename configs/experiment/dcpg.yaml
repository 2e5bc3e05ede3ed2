# @package _global_
# DCPG, small, on 8 levels of Procgen's coinrun
defaults:
  - ppo
  - override /model: dcpg
  - override /data: ppg
  - _self_

data:
  aux_every: 8
  aux_epochs: 2
  aux_batch_size: 256
  aux_length: 16
