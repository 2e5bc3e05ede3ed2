defaults:
  - tdmpc2_offline
  - _self_

dataset: ${env.id}  # the published data has its task set's name
eval_every: 100000
