defaults:
  - _self_
  - env: default
  - hydra: default

ckpt_path: null
policy: checkpoint  # or random
steps: null
out: null  # FILE.hdf5
explore: true  # sample the policy's actions; false takes its best
seed: 0
overwrite: false
