# @package _global_
# The same network and data, by behaviour cloning
defaults:
  - qtransformer
  - override /model: qtransformer_bc
  - _self_

model:
  dropout: 0.0
  step_embeddings: 1
