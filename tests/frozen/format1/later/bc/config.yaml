experiment: bc
seed: 0
env_steps: null
run_dir: bc
ckpt_path: null
init_from: null
inherit: []
optimizers: {}
compile: false
matmul_precision: highest
video: false
baseline_seconds: 0.0
objective: eval/return_mean
run_id: bce4243dec20
model:
  encoder: auto
  encoder_pretrained: null
  encoder_frozen: false
  encoder_lr: null
  text_encoder: sentence-transformers/all-MiniLM-L6-v2
  read_as: null
  _target_: voltrl.algorithms.bc.BC
  width: 4
  layers: 2
  lr: 0.001
  standardize: true
  random_shift: null
data:
  columns: {}
  episode_length: null
  terminals: null
  action_units: null
  num_episodes: null
  select: null
  select_seed: null
  storage: null
  generated_steps: 1000
  _target_: voltrl.algorithms.bc.BCDataModule
  dataset: point.hdf5
  actions: null
  batch_size: 16
  eval_every: 10
  best_fraction: 1.0
env:
  id: toy_envs:Point-v0
  kwargs: {}
  max_episode_steps: null
  reference_returns: null
  entry_point: null
  wrappers: null
  action_repeat: null
  obs: null
  image_size: null
  frame_stack: null
  tasks: null
  num_levels: null
  start_level: null
  difficulty: null
  workers: null
  action_masks: null
trainer:
  _target_: pytorch_lightning.Trainer
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32
  max_steps: 12
  log_every_n_steps: 4
  enable_model_summary: false
callbacks:
  evaluation:
    _target_: voltrl.callbacks.Evaluation
    episodes: 2
    num_envs: 10
    max_length: null
  video:
    _target_: voltrl.callbacks.Video
    enabled: false
    size: 256
    max_frames: 1000
  progress:
    _target_: voltrl.callbacks.Progress
  checkpoints:
    _target_: voltrl.callbacks.Checkpoints
    every_seconds: 1
    monitor: eval/return_mean
    mode: max
    keep: 0
logger: {}
