# @package _global_
# Q-Transformer from pixels and instructions, on generated data that mostly fails; downloads a sentence model once
defaults:
  - override /model: qtransformer
  - override /data: qtransformer

env:
  id: voltrl/Instructed-v0
trainer:
  max_steps: 3000
model:
  history: 2
  bins: 7
  dropout: 0.0
  discount: 0.8
  lr: 2.0e-3
  target_rate: 0.02
data:
  dataset: instructed-scripted-local
  batch_size: 64
callbacks:
  evaluation:
    episodes: 200
