experiment: ddcpg
seed: 0
env_steps: null
run_dir: ddcpg
ckpt_path: null
init_from: null
video: false
run_id: 3c89a0aa0c0a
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
  normalize_observations: true
  greedy: false
  _target_: voltrl.algorithms.dcpg.DDCPG
  value_drift_weight: 1.0
  policy_drift_weight: 1.0
  dynamics_weight: 1.0
data:
  _target_: voltrl.data.RolloutDataModule
  env_steps: null
  num_envs: 4
  length: 8
  epochs: 1
  batch_size: 16
  aux_every: 2
  reward_discount: 0.99
  storage: memory
  eval_rollouts: 96
  eval_every: 10
  aux_rollouts: null
  aux_epochs: 3
  aux_batch_size: 16
  aux_length: 4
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
