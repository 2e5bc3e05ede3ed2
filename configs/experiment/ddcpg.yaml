# @package _global_
# DDCPG, small, on 8 levels of Procgen's coinrun
defaults:
  - dcpg
  - override /model: ddcpg
  - override /data: ppg
  - _self_
