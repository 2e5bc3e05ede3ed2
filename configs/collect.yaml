defaults:
  - _self_
  - env: default
  - hydra: default

ckpt_path: null  # The checkpoint that acts. For a task set, it may be a list with one for each task.
policy: checkpoint  # checkpoint, or random for uniformly random actions.
steps: null  # The number of actions to record.
out: null  # FILE.hdf5. For Minari it is an id such as mine/walk-v0, or a folder such as ./walk-v0.
format: hdf5  # hdf5, which is D4RL's layout, or minari.
explore: true  # true samples the policy's actions, and false takes its best.
seed: 0  # Chooses the episodes and the sampled actions.
overwrite: false  # Replaces the output if it exists.
device: cpu  # Where the policy runs: cpu, cuda, cuda:N or auto.
matmul_precision: null  # The precision of float32 matrix products: highest, high or medium. null is that of training.
mpc: null  # With false, TD-MPC2 acts from its prior and does not plan.
model: {}  # Replaces settings of the checkpoint's model, as in +model.NAME=VALUE.
trust: false  # Lets a checkpoint or a dataset name Python files, wrappers and paths that you have never used.
