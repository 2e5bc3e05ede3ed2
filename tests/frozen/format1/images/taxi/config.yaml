experiment: ppo
seed: 0
env_steps: null
run_dir: taxi
ckpt_path: null
init_from: null
inherit: []
compile: false
video: false
run_id: 8c4ec288df24
model:
  encoder: conv
  width: 4
  shared_encoder: null
  discount: 0.99
  trace: 0.95
  clip: 0.2
  entropy_weight: 0.01
  lr: 0.0005
  lr_decay: false
  max_grad_norm: 0.5
  normalize_rewards: true
  normalize_observations: false
  greedy: true
  _target_: voltrl.algorithms.dcpg.PPO
  value_weight: 0.5
  value_clip: 0.2
data:
  _target_: voltrl.data.RolloutDataModule
  env_steps: null
  num_envs: 4
  length: 8
  epochs: 2
  batch_size: 16
  aux_every: null
  reward_discount: 0.99
  storage: memory
  eval_rollouts: 32
  eval_every: 10
env:
  id: Taxi-v4
  kwargs: {}
  max_episode_steps: 20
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
    num_envs: 100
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
  values:
    _target_: voltrl.algorithms.dcpg.ValueStatistics
    stiffness_states: null
logger: {}
