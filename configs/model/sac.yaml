defaults:
  - encoding
  - _self_

_target_: voltrl.algorithms.sac.SAC
width: 256
layers: 2
lr: 3.0e-4
discount: 0.99
target_rate: 0.005
target_every: 1
initial_temperature: 0.1
random_shift: null  # of images, in pixels; null is 1/21 of their side
actor_keys: null  # the parts of a dict observation that the actor reads; null is all but a privileged group
critic_keys: null  # null is all
critic: plain  # or layer_norm, or xqc
critics: 2
critic_subset: null  # a target takes the lowest of so many critics; null is all
entropy_per_action: -1.0  # the target
entropy_backup: true
actor_every: 1
