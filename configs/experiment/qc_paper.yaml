# @package _global_
# Q-chunking with the published settings, on OGBench's cube-double (downloads it)
defaults:
  - override /model: fql
  - override /data: offline

env:
  id: ogbench/cube-double-singletask-task2-v0
trainer:
  max_steps: 1000000
model:
  chunk: 5
  candidates: 32
data:
  dataset: cube-double-play-singletask-task2-v0
  rewards: ${for_data:[puzzle-*,scene-*],${oc.create:{sparse_at:0,shift:-1}},null}  # the paper's sparse rewards
  batch_size: 256
  eval_every: 100000
callbacks:
  evaluation:
    episodes: 50
