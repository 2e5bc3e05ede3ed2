# @package _global_
# Q-Transformer's offline Q-learning, on Hopper data that is generated locally
defaults:
  - override /model: qtransformer
  - override /data: qtransformer

env:
  id: Hopper-v4
trainer:
  max_steps: 6000
