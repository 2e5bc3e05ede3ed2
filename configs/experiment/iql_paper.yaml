# @package _global_
# Implicit Q-learning with the published settings, on D4RL's hopper-medium-v2 (downloads it)
defaults:
  - override /model: iql
  - override /data: offline
  - override /env: d4rl

# The values for each family of datasets are those of ikostrikov/implicit_q_learning. The last are for locomotion.
trainer:
  max_steps: 1000000
model:
  standardize: false
  expectile: ${for_data:antmaze-*-v?,0.9,0.7}
  inverse_temperature: ${for_data:antmaze-*-v?,10.0,[pen-*-v?,door-*-v?,hammer-*-v?,relocate-*-v?,kitchen-*-v?],0.5,3.0}
  actor_dropout: ${for_data:[pen-*-v?,door-*-v?,hammer-*-v?,relocate-*-v?,kitchen-*-v?],0.1,0.0}
  reward_scale: ${for_data:[antmaze-*-v?,pen-*-v?,door-*-v?,hammer-*-v?,relocate-*-v?,kitchen-*-v?],1.0,null}
  reward_shift: ${for_data:antmaze-*-v?,-1.0,0.0}
data:
  dataset: hopper-medium-v2
  batch_size: 256
  eval_every: ${for_data:antmaze-*-v?,100000,5000}
callbacks:
  evaluation:
    episodes: ${for_data:antmaze-*-v?,100,10}
