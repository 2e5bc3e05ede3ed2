# @package _global_
# DAAC with the settings of snu-mllab/DCPG, on 200 levels of Procgen's bigfish
defaults:
  - ppo_paper
  - override /model: daac
  - override /data: daac
  - _self_
