defaults:
  - _self_
  - env: default
  - hydra: default

ckpt_path: null  # for a task set, also a list with one for each task
policy: checkpoint  # or random
steps: null
out: null  # FILE.hdf5; for Minari an id such as mine/walk-v0, or a folder such as ./walk-v0
format: hdf5  # D4RL's layout, or minari
explore: true  # sample the policy's actions; false takes its best
seed: 0
overwrite: false
device: cpu  # or cuda, cuda:N, auto
matmul_precision: null  # highest, high or medium; null is that of training
mpc: null  # false has TD-MPC2 act from its prior, without planning
model: {}  # replaces other settings of the checkpoint's model: +model.NAME=VALUE
