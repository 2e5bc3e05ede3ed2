defaults:
  - _self_
  - model: null
  - data: null
  - env: default
  - trainer: default
  - callbacks: default
  - logger: csv
  - hydra: default
  - experiment: null
  - debug: null
  - optional debug@model: ${debug}/model/${model}
  - optional debug@data: ${debug}/data/${data}
  - optional debug@env: ${debug}/env/${data}

experiment: ${hydra:runtime.choices.experiment}  # The recipe, which chooses the algorithm, the task and their settings.
seed: 0  # Decides the initial weights and every random draw.
env_steps: null  # The budget of an online run in simulator steps, summed over devices.
run_dir: null  # The folder for all output. A run that is there continues. null makes a new one under runs/.
ckpt_path: null  # Resumes the run of this checkpoint.
init_from: null  # Starts a new run from this checkpoint's weights.
accept_changes: false  # Continues a run although its code has changed.
trust: false  # Lets a checkpoint or a dataset name Python files, wrappers and paths that you have never used.
inherit: []  # The settings that init_from's run supplies unless you give them, such as model.* and !model.lr.
optimizers: {}  # Changes the optimisers, as in optimizers.all.kind=AdamW or optimizers.actor.max_grad_norm=1.
compile: auto  # auto compiles the update if the run is long enough to gain. It also takes true, false or a backend.
matmul_precision: highest  # The precision of float32 matrix products. high lets a GPU use TF32, and medium bf16.
video: false  # Films an episode at each evaluation.
baseline_seconds: null  # The most time for measuring random and constant actions, which include full force. null is 60 in a simulator that voltrl knows, and otherwise 0.
objective: null  # The column of metrics.csv whose last value a tuning study optimises. null is the evaluated return, in Procgen on the training levels.
run_id: null  # The run's identity in wandb. null makes one up.
