defaults:
  - ppg
  - _self_

aux_every: 1
aux_rollouts: 1
aux_epochs: 9
aux_batch_size: null  # batch_size
aux_length: 1
