# @package _global_
# Q-chunking, small, moves a cube with a robot arm, from OGBench data that is generated locally
defaults:
  - override /model: fql
  - override /data: offline

env:
  id: ogbench/cube-single-singletask-task2-v0
trainer:
  max_steps: 50000
model:
  chunk: 5
  candidates: 32
  target_candidates: 4
  width: 256
  layers: 2
  flow_steps: 5
  lr: 1.0e-3
  target_rate: 0.02
  standardize: true
data:
  dataset: cube-single-play-singletask-task2-local
  rewards: ${for_data:[puzzle-*,scene-*],${oc.create:{sparse_at:0,shift:-1}},null}  # the paper's sparse rewards
  batch_size: 256
  eval_every: 10000
callbacks:
  evaluation:
    episodes: 50
