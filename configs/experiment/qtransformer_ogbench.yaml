# @package _global_
# Q-Transformer moves a cube with a robot arm, from OGBench data that is generated locally
defaults:
  - override /model: qtransformer
  - override /data: qtransformer

env:
  id: ogbench/cube-single-singletask-task2-v0
trainer:
  max_steps: 24000
model:
  bins: 15
  width: 96
  dropout: 0.0
  step_embeddings: 1
  lr: 3.0e-3
  conservative_weight: 0.3
  n_step: 10
  skip_dimensions: true
  target_rate: 0.05
  temperature: 0.04  # the best bins alone leave the arm standing still
data:
  dataset: cube-single-play-singletask-task2-local
  rewards: ${for_data:[puzzle-*,scene-*],${oc.create:{sparse_at:0,shift:-1}},null}  # sparse, as in the paper on Q-chunking
  batch_size: 256
  eval_every: 8000
callbacks:
  evaluation:
    episodes: 50
