# @package _global_
# TD-MPC2, small, offline on three dm_control tasks, with data that is generated locally
defaults:
  - override /model: tdmpc2_small
  - override /data: tdmpc2_offline

mpc: true
env:
  id: mt3
trainer:
  max_steps: 9000
data:
  dataset: mt3-scripted-local
  batch_size: 128
  eval_every: 3000
callbacks:
  evaluation:
    num_envs: 30
