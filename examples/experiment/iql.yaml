# @package _global_
# Implicit Q-learning, on Hopper data that is generated locally
defaults:
  - override /model: iql
  - override /data: offline

env:
  id: Hopper-v4
trainer:
  max_steps: 15000
data:
  _target_: examples.iql.IQLDataModule
  dataset: hopper-medium-local
  batch_size: 128
  eval_every: 2500
