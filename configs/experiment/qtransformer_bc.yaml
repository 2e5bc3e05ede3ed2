# @package _global_
# The same network and data, by behaviour cloning
defaults:
  - qtransformer
  - override /model: qtransformer_bc
  - _self_

model:
  dropout: ${for_data:hopper-mixed-local,0.0,0.1}
  step_embeddings: ${for_data:hopper-mixed-local,1,1000}
