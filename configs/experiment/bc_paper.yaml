# @package _global_
# Behaviour cloning with the settings of tinkoff-ai/CORL, on D4RL's hopper-medium-v2 (downloads it)
defaults:
  - override /model: bc
  - override /data: bc
  - override /env: d4rl

trainer:
  max_steps: 1000000
data:
  dataset: hopper-medium-v2
  batch_size: 256
  eval_every: 5000
