# @package _global_
# SAC with XQC's networks, for a simulator with many copies: a cheetah runs. See docs/how-to/robots.md.
defaults:
  - override /model: sac
  - override /data: sac

env:
  id: envpool/HalfCheetah-v4
env_steps: 256000
matmul_precision: medium
model:
  critic: xqc
  critics: 1
  lr: 1.0e-3
  discount: 0.97
  target_rate: 0.05
  initial_temperature: 0.001
  entropy_per_action: -0.5
  entropy_backup: false
  actor_every: 2
optimizers:
  all:
    schedule: cosine
data:
  num_envs: 128
  warmup_steps: 8192
  random_warmup: false
  updates_per_step: 0.03125
  batch_size: 512
  n_step: 3
  eval_every: 2000
