# @package _global_
# PPO with the settings of snu-mllab/DCPG, on 200 levels of Procgen's bigfish
defaults:
  - override /model: ppo
  - override /data: ppo
  - override /callbacks: ppo

env:
  id: procgen/bigfish
env_steps: 24985600  # the whole rollouts in 25 million
