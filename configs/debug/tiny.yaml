# @package _global_
# Seconds, through every phase. An algorithm adds its own sizes in tiny/model/, tiny/data/ and tiny/env/, under the names
# of its model config, its data config, and its data config again.
env_steps: null
compile: false
baseline_seconds: 0
trainer:
  max_steps: 30
  log_every_n_steps: 4
data:
  batch_size: 16
  eval_every: 10
callbacks:
  evaluation:
    episodes: 2
