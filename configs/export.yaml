defaults:
  - _self_
  - env: default
  - hydra: default

ckpt_path: null  # The checkpoint to export.
out: null  # FILE.pt2 for torch.export, or FILE.onnx.
task: null  # For a task set, the name or id of the task to export.
batch_size: null  # Fixes the size of a batch. With null, the file takes any size.
overwrite: false  # Replaces the output if it exists.
mpc: null  # With false, TD-MPC2's prior is exported without its planner.
model: {}  # Replaces settings of the checkpoint's model, as in +model.NAME=VALUE.
trust: false  # Lets a checkpoint or a dataset name Python files, wrappers and paths that you have never used.
