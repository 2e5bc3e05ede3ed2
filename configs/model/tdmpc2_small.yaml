# Small enough to learn on two cores.
defaults:
  - tdmpc2
  - _self_

encoder_width: 64
width: 96
latent_size: 32
num_q: 2
task_size: 8
dropout: 0.0
lr: 2.0e-3
encoder_lr_scale: 1.0
target_rate: 0.02
iterations: 3
samples: 64
prior_samples: 8
elites: 8
