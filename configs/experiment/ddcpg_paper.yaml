# @package _global_
# DDCPG with the settings of snu-mllab/DCPG, on 200 levels of Procgen's bigfish
defaults:
  - ppo_paper
  - override /model: ddcpg
  - override /data: ppg
  - _self_
