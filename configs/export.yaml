defaults:
  - _self_
  - env: default
  - hydra: default

ckpt_path: null
out: null  # FILE.pt2 for torch.export, or FILE.onnx
task: null  # of a task set: its name or id
batch_size: null  # null takes any
overwrite: false
mpc: null  # false exports TD-MPC2's prior, without the planner
model: {}  # replaces other settings of the checkpoint's model: +model.NAME=VALUE
