# @package _global_
# PPG with the settings of snu-mllab/DCPG, on 200 levels of Procgen's bigfish
defaults:
  - ppo_paper
  - override /model: ppg
  - override /data: ppg
  - _self_
