# @package _global_
# The same network and data, by behaviour cloning
defaults:
  - qtransformer
  - override /model: qtransformer_bc
  - _self_
