experiment: qtransformer
seed: 0
env_steps: null
run_dir: qtransformer
ckpt_path: null
init_from: null
run_id: 2d08977a840a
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
  discount: 0.99
  conservative_weight: 1.0
  monte_carlo_floor: true
  n_step: 1
  skip_dimensions: false
  target_rate: 0.01
data:
  _target_: voltrl.algorithms.qtransformer.QTransformerDataModule
  dataset: point.hdf5
  generated_steps: 1000
  batch_size: 16
  eval_every: 10
env:
  id: toy_envs:Point-v0
  kwargs: {}
  max_episode_steps: null
  reference_returns: null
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
  progress:
    _target_: voltrl.callbacks.Progress
  checkpoints:
    _target_: voltrl.callbacks.Checkpoints
    every_seconds: 1
    monitor: eval/return_mean
logger: {}
