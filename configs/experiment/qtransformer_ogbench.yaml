# @package _global_
# Q-Transformer with action chunks moves a cube with a robot arm, from OGBench data that is generated locally
defaults:
  - override /model: qtransformer
  - override /data: qtransformer

env:
  id: ogbench/cube-single-singletask-task2-v0
trainer:
  max_steps: 50000
model:
  chunk: 5
  bins: 15
  dropout: 0.0
  step_embeddings: 1
  lr: 2.0e-3
  conservative_weight: 0.1
  target_rate: 0.05
data:
  dataset: cube-single-play-singletask-task2-local
  rewards: ${for_data:[puzzle-*,scene-*],{sparse_at:0,shift:-1},null}  # sparse, as in the paper on Q-chunking
  eval_every: 10000
callbacks:
  evaluation:
    episodes: 50
