# @package _global_
# Q-Transformer swings up Pendulum-v1 after seeing only random actions
defaults:
  - override /model: qtransformer
  - override /data: qtransformer

env:
  id: Pendulum-v1
trainer:
  max_steps: 10000
data:
  dataset: pendulum-random-local
model:
  bins: 16
  discount: 0.98
  conservative_weight: 0.05  # random data covers every bin, so there is little to be wary of
