# @package _global_
# TD-MPC2 with the published settings, offline on its 30 tasks; downloads their data, and needs GPUs
defaults:
  - override /model: tdmpc2
  - override /data: tdmpc2_published

mpc: true
env:
  id: mt30
trainer:
  max_steps: 10000000
model:
  size: 48
callbacks:
  checkpoints:
    monitor: eval/score
