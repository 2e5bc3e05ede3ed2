# @package _global_
# Q-Transformer moves a cube with a robot arm, from OGBench data that is generated locally
defaults:
  - override /model: qtransformer
  - override /data: qtransformer

env:
  id: ogbench/cube-single-singletask-task2-v0
trainer:
  max_steps: 40000
model:
  bins: 15
  width: 64
  heads: 2
  dropout: 0.0
  step_embeddings: 1
  ignored_inputs: ${for_data:[cube-*,puzzle-*,scene-*],${oc.create:[6,7,8,9,10,11]},null}  # the joints' velocities
  lr: 3.0e-3
  error: cross_entropy
  discount: 0.98
  conservative_weight: 0.2
  n_step: 10
  target_rate: 0.05
  temperature: 0.08  # the best bins alone leave the arm standing still
data:
  dataset: cube-single-play-singletask-task2-local
  rewards: ${for_data:[puzzle-*,scene-*],${oc.create:{sparse_at:0,shift:-1}},null}  # sparse, as in the paper on Q-chunking
  batch_size: 128
  eval_every: 20000
callbacks:
  evaluation:
    episodes: 20
