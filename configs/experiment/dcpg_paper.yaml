# @package _global_
# DCPG with the settings of snu-mllab/DCPG, on 200 levels of Procgen's bigfish
defaults:
  - ppo_paper
  - override /model: dcpg
  - override /data: ppg
  - _self_
