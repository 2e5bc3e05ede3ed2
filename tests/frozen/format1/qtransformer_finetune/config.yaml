experiment: qtransformer_finetune
seed: 0
env_steps: null
run_dir: qtransformer_finetune
ckpt_path: null
init_from: null
inherit:
- env.*
- model.*
- data.*
- '!model.exploration'
- '!model.lr'
- '!data.env_steps'
- '!data.batch_size'
- '!data.eval_every'
- '!data.storage'
compile: false
video: false
run_id: a06eb55de138
model:
  _target_: voltrl.algorithms.qtransformer.QTransformer
  bins: 8
  history: 2
  width: 4
  layers: 1
  heads: 1
  dropout: 0.1
  dueling: false
  step_embeddings: 16
  rotary_base: 10000.0
  standardize: true
  lr: 0.001
  weight_decay: 0.0001
  warmup_fraction: 0.1
  max_grad_norm: 1.0
  exploration: 0.3
  discount: 0.99
  conservative_weight: 1.0
  monte_carlo_floor: true
  n_step: 1
  skip_dimensions: false
  target_rate: 0.01
data:
  columns: {}
  episode_length: null
  terminals: null
  action_units: null
  num_episodes: null
  select: null
  select_seed: null
  storage: memory
  generated_steps: 1000
  _target_: voltrl.algorithms.qtransformer.QTransformerOnlineDataModule
  env_steps: null
  num_envs: 2
  warmup_steps: 20
  warmup_updates: 0
  updates_per_step: 0.1
  capacity: 10000
  batch_size: 16
  eval_every: 10
  dataset: point.hdf5
  dataset_fraction: 0.5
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
trainer:
  _target_: pytorch_lightning.Trainer
  accelerator: cpu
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
logger: {}
