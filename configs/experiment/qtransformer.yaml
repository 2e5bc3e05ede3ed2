# @package _global_
# Q-Transformer learns to hop from generated Hopper data in which most episodes fall early
defaults:
  - override /model: qtransformer_hopper
  - override /data: qtransformer

env:
  id: Hopper-v4
trainer:
  max_steps: 6000
data:
  dataset: hopper-mixed-local
