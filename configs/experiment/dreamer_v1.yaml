# @package _global_
# DreamerV1, small, on Pendulum-v1
defaults:
  - override /model: dreamer_v1
  - override /data: dreamer_v1
  - override /callbacks: dreamer

env:
  id: Pendulum-v1
trainer:
  max_steps: 5000
model:
  state_size: 64
  width: 64
  rssm_width: 64
  depth: 8
  latents: 16
  discount: 0.97
  free_nats: 1.0
  lr: 2.0e-3
  actor_lr: 3.0e-4
  critic_lr: 1.0e-3
data:
  num_envs: 4
  warmup_steps: 1600
  batch_size: 16
  length: 16
  train_ratio: 64.0
  burst: 1
  across_episodes: ${for_env:Pendulum-v1,false}
  capacity: 100000
  eval_every: 1000
