experiment: dreamer_v1
seed: 0
env_steps: null
run_dir: dreamer_v1
ckpt_path: null
init_from: null
video: false
run_id: 41f93aa5e6ad
model:
  _target_: voltrl.algorithms.dreamer.DreamerV1
  state_size: 8
  width: 8
  rssm_width: 8
  depth: 2
  latents: 4
  horizon: 3
  discount: 0.97
  trace: 0.95
  free_nats: 1.0
  kl_weight: 1.0
  lr: 0.002
  actor_lr: 0.0003
  critic_lr: 0.001
  max_grad_norm: 100.0
  exploration_std: 0.0
data:
  columns: {}
  episode_length: null
  terminals: null
  action_units: null
  num_episodes: null
  select: null
  storage: memory
  generated_steps: null
  _target_: voltrl.algorithms.dreamer.DreamerDataModule
  env_steps: null
  num_envs: 2
  warmup_steps: 20
  random_warmup: true
  warmup_updates: 0
  train_ratio: 32.0
  burst: 3
  batch_size: 16
  length: 4
  across_episodes: null
  fresh_first: false
  replay_context: false
  capacity: 10000
  dataset: null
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
  dreams:
    _target_: voltrl.algorithms.dreamer.Dreams
    context: 10
    horizon: 15
    clips: 6
logger: {}
