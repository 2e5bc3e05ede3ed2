defaults:
  - _self_
  - env: default
  - hydra: default

ckpt_path: null
episodes: null  # null: as in training
seed: null  # null: the run's, which repeats the logged evaluation
run_dir: null  # where result.json goes; null makes a new folder under runs/
video: false
mpc: null  # false has TD-MPC2 act from its prior, without planning
model: {}  # replaces other settings of the checkpoint's model: +model.NAME=VALUE
