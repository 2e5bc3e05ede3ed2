defaults:
  - _self_
  - env: default
  - hydra: default

ckpt_path: null  # The checkpoint to evaluate.
episodes: null  # The number of episodes. null plays as many as training did.
seed: null  # Chooses the episodes. null plays new ones, and the run's own seed repeats its logged evaluation.
run_dir: null  # The folder for result.json. null makes a new one under runs/.
max_length: null  # Cuts an episode after this many actions. null does as training did.
baseline_seconds: null  # The most time for measuring random and constant actions, which include full force. null does as training did in a simulator that voltrl knows, and is otherwise 0.
video: false  # Films one episode.
device: cpu  # Where the policy runs: cpu, cuda, cuda:N or auto.
matmul_precision: null  # The precision of float32 matrix products: highest, high or medium. null is that of training.
mpc: null  # With false, TD-MPC2 acts from its prior and does not plan.
model: {}  # Replaces settings of the checkpoint's model, as in +model.NAME=VALUE.
trust: false  # Lets a checkpoint or a dataset name Python files, wrappers and paths that you have never used.
