# @package _global_
# Flow Q-learning with the published settings, on D4RL's pen-cloned-v1 (downloads it)
defaults:
  - override /model: fql
  - override /data: offline
  - override /env: d4rl

# The values for each dataset are those in the README of seohongpark/fql.
trainer:
  max_steps: 500000
model:
  alpha: ${for_data:pen-expert-v?,3000.0,[pen-*-v?,hammer-cloned-v?,relocate-human-v?],10000.0,[door-*-v?,hammer-*-v?,relocate-*-v?],30000.0,antmaze-large-*-v?,3.0,10.0}
  target_value: ${for_data:[pen-*-v?,door-*-v?,hammer-*-v?,relocate-*-v?],min,mean}
  reward_shift: ${for_data:antmaze-*-v?,-1.0,0.0}
data:
  dataset: pen-cloned-v1
  batch_size: 256
  eval_every: 100000
callbacks:
  evaluation:
    episodes: 50
