experiment: tdmpc2
seed: 0
env_steps: null
run_dir: tdmpc2
ckpt_path: null
init_from: null
inherit: []
compile: false
video: false
run_id: 2014b1abf8c1
model:
  _target_: voltrl.algorithms.tdmpc2.TDMPC2
  size: 5
  encoder_width: 4
  encoder_layers: 2
  width: 4
  latent_size: 8
  num_q: 3
  task_size: 4
  dropout: 0.01
  episodic: null
  horizon: 3
  discount: null
  rho: null
  consistency_weight: 20.0
  reward_weight: 0.1
  value_weight: 0.1
  termination_weight: 1.0
  entropy_weight: 0.0001
  lr: 0.002
  lr_decay: false
  encoder_lr_scale: 1.0
  max_grad_norm: 20.0
  target_rate: 0.02
  mpc: true
  iterations: 2
  samples: 12
  prior_samples: 2
  elites: 4
  temperature: 0.5
  min_std: 0.05
  max_std: 2.0
data:
  _target_: voltrl.algorithms.tdmpc2.TDMPC2DataModule
  env_steps: null
  num_envs: 4
  warmup_steps: 20
  warmup_updates: 4
  updates_per_step: 1.0
  capacity: 10000
  storage: memory
  batch_size: 16
  eval_every: 10
env:
  id: toy_envs:Point-v0
  kwargs: {}
  max_episode_steps: 20
  reference_returns: null
  entry_point: null
  wrappers: null
  action_repeat: null
  obs: null
  image_size: null
  frame_stack: 3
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
mpc: true
