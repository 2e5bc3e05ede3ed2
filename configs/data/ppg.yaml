# Also DCPG's and DDCPG's
defaults:
  - ppo
  - _self_

epochs: 1
aux_every: 32
aux_rollouts: null  # the latest ones, which the auxiliary phase trains on; null is the whole cycle
aux_epochs: 6
aux_batch_size: 1024
aux_length: null  # consecutive steps that are drawn together; null is length
