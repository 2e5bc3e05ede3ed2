# @package _global_
# Q-Transformer reaches a goal that no logged episode reaches from the start
defaults:
  - override /model: qtransformer
  - override /data: qtransformer

env:
  id: voltrl/Crossing-v0
trainer:
  max_steps: 1500
data:
  dataset: crossing-scripted-local
  eval_every: 500
model:
  # An odd number has a bin at 0. An even one splits the data's commonest action in two, and greedy cloning then misses it.
  bins: 9
  width: 32
  step_embeddings: 1
  lr: 3.0e-3
  discount: 0.98
  target_rate: 0.05
callbacks:
  evaluation:
    episodes: 200
    num_envs: 50
