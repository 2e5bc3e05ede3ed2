experiment: sac
seed: 0
env_steps: null
run_dir: sac
ckpt_path: null
init_from: null
inherit: []
compile: false
video: false
run_id: ce74e1c6347e
model:
  _target_: voltrl.algorithms.sac.SAC
  width: 4
  layers: 2
  lr: 0.001
  discount: 0.99
  target_rate: 0.005
  target_every: 1
  initial_temperature: 0.1
data:
  _target_: voltrl.algorithms.sac.SACDataModule
  env_steps: null
  num_envs: 1
  warmup_steps: 4
  warmup_updates: 0
  updates_per_step: 1.0
  capacity: 10000
  storage: memory
  batch_size: 16
  eval_every: 10
env:
  id: rich_envs:Cameras-v0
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
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32
  max_steps: 4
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
