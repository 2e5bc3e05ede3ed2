defaults:
  - dreamer
  - _self_

num_envs: 1
warmup_steps: 2500
random_warmup: true
train_ratio: 320.0
burst: 100
batch_size: 32
length: 50
across_episodes: null
fresh_first: false
replay_context: false
capacity: 501000
eval_every: 2500
