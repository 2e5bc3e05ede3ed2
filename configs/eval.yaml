defaults:
  - _self_
  - env: default
  - hydra: default

ckpt_path: null
episodes: null  # null: as in training
seed: null  # null: the run's, which repeats the logged evaluation
run_dir: null  # where result.json goes; null makes a new folder under runs/
max_length: null  # cuts an episode after this many actions; null: as in training
baseline_seconds: null  # for what random and constant actions score; null: as in training, and 0 skips it
video: false
device: cpu  # or cuda, cuda:N, auto
matmul_precision: null  # highest, high or medium; null is that of training
mpc: null  # false has TD-MPC2 act from its prior, without planning
model: {}  # replaces other settings of the checkpoint's model: +model.NAME=VALUE
