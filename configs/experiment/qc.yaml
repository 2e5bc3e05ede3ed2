# @package _global_
# Q-chunking, small, moves a cube with a robot arm, from OGBench data that is generated locally
defaults:
  - override /model: fql
  - override /data: offline

env:
  id: ogbench/cube-single-singletask-task2-v0
trainer:
  max_steps: 25000
model:
  chunk: 5
  candidates: 4
  width: 256
  layers: 2
  flow_steps: 5
  lr: 2.0e-3
  lr_decay: true
  target_rate: 0.05
  standardize: true
  ignored_inputs: ${for_data:[cube-*,puzzle-*,scene-*],${oc.create:[6,7,8,9,10,11]},null}  # the joints' velocities
data:
  dataset: cube-single-play-singletask-task2-local
  # These are the paper's sparse rewards, with every value raised by 100. A small critic is more exact near 0.
  rewards: ${for_data:[cube-single-*,puzzle-*,scene-*],${oc.create:{sparse_at:0,scale:100}},null}
  batch_size: 256
  eval_every: 5000
callbacks:
  evaluation:
    episodes: 10
