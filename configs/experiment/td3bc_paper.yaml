# @package _global_
# TD3+BC with the published settings, on D4RL's hopper-medium-v2 (downloads it)
defaults:
  - override /model: td3bc
  - override /data: offline
  - override /env: d4rl

trainer:
  max_steps: 1000000
data:
  dataset: hopper-medium-v2
  batch_size: 256
  eval_every: 5000
