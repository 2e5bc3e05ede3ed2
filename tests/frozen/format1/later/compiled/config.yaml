experiment: sac
seed: 0
env_steps: null
run_dir: compiled
ckpt_path: null
init_from: null
inherit: []
optimizers: {}
compile: eager
matmul_precision: highest
video: false
baseline_seconds: 0.0
objective: eval/return_mean
run_id: 1708332cf21c
model:
  encoder: auto
  encoder_pretrained: null
  encoder_frozen: false
  encoder_lr: null
  text_encoder: sentence-transformers/all-MiniLM-L6-v2
  read_as: null
  _target_: voltrl.algorithms.sac.SAC
  width: 4
  layers: 2
  lr: 0.001
  discount: 0.99
  target_rate: 0.005
  target_every: 1
  initial_temperature: 0.1
  random_shift: null
data:
  env_steps: null
  num_envs: 1
  warmup_steps: 20
  warmup_updates: 0
  updates_per_step: 1.0
  capacity: 10000
  storage: memory
  batch_size: 16
  eval_every: 10
  n_step: 1
  prioritized: false
  priority_exponent: 0.6
  importance_exponent: 0.4
  her: false
  her_fraction: 0.8
  _target_: voltrl.algorithms.sac.SACDataModule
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
  action_masks: null
  tasks: null
  num_levels: null
  start_level: null
  difficulty: null
  workers: null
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
