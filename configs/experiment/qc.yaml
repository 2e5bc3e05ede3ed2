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
  candidates: 8
  target_candidates: 3
  width: 160
  layers: 3
  frequency: 4.0
  error: ${for_data:[cube-single-*,puzzle-*,scene-*],cross_entropy,squared}
  flow_steps: 5
  lr: 2.0e-3
  lr_decay: true
  target_rate: 0.05
  standardize: true
  ignored_inputs: ${for_data:[cube-*,puzzle-*,scene-*],${oc.create:[6,7,8,9,10,11]},null}  # the joints' velocities
data:
  dataset: cube-single-play-singletask-task2-local
  # These are the paper's sparse rewards, shifted so that a solved step earns 1 and any other 0.
  rewards: ${for_data:[cube-single-*,puzzle-*,scene-*],${oc.create:{sparse_at:0}},null}
  batch_size: 256
  eval_every: 10000
callbacks:
  evaluation:
    episodes: 10
