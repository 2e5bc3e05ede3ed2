experiment: gac
seed: 0
env_steps: null
run_dir: gac
ckpt_path: null
init_from: null
inherit: []
compile: false
video: false
run_id: ff329a5f09fb
model:
  _target_: voltrl.algorithms.gac.GAC
  width: 4
  layers: 2
  lr: 0.001
  discount: 0.98
  target_rate: 0.03
  target_every: 1
  initial_temperature: 0.1
  reward_width: 4
  reward_network: null
  reward_kwargs: {}
  reward_lr: 0.0003
  reward_every: 2
  reward_stop: 24
  q_gradient_steps: 1
  head_start: 4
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
  _target_: voltrl.algorithms.gac.GACDataModule
  env_steps: null
  num_envs: 1
  warmup_steps: 20
  warmup_updates: 0
  updates_per_step: 1.0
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
  rewards:
    _target_: voltrl.algorithms.gac.RewardFiles
  imitation: null
logger: {}
