# @package _global_
# Q-Transformer at full size on D4RL's halfcheetah-medium-expert-v2 (downloads it)
defaults:
  - qtransformer_bc_paper
  - override /model: qtransformer
  - _self_

model:
  target_rate: 1.0e-3
callbacks:
  evaluation:
    episodes: 10
    num_envs: 10
