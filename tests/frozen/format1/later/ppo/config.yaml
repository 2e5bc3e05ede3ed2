experiment: ppo_hopper
seed: 0
env_steps: null
run_dir: ppo
ckpt_path: null
init_from: null
inherit: []
optimizers: {}
compile: false
matmul_precision: highest
video: false
baseline_seconds: 0.0
objective: eval/return_mean
run_id: 43a5db3cde69
model:
  encoder: impala
  encoder_pretrained: null
  encoder_frozen: false
  encoder_lr: null
  text_encoder: sentence-transformers/all-MiniLM-L6-v2
  read_as: null
  conv_layers: small
  width: 4
  shared_encoder: null
  discount: 0.99
  gae_lambda: 0.95
  clip: 0.2
  entropy_weight: 0.0
  lr: 0.0003
  lr_decay: false
  anneal: false
  max_grad_norm: 0.5
  normalize_rewards: true
  normalize_observations: true
  greedy: true
  recurrent: true
  memory_size: 4
  sequence_length: 2
  _target_: voltrl.algorithms.ppo.PPO
  value_weight: 1.0
  value_clip: null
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
  eval_rollouts: 20
  eval_every: 10
env:
  id: toy_envs:Point-v0
  kwargs: {}
  max_episode_steps: 20
  reference_returns: null
  entry_point: null
  wrappers:
  - entry_point: gymnasium.wrappers:NormalizeObservation
  - entry_point: gymnasium.wrappers:NormalizeReward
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
    num_envs: 100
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
  values:
    _target_: voltrl.algorithms.ppo.ValueStatistics
    stiffness_states: null
logger: {}
