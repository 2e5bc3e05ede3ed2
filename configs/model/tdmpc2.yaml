defaults:
  - encoding
  - _self_

_target_: voltrl.algorithms.tdmpc2.TDMPC2
size: 5  # 1, 5, 19, 48 or 317 million parameters; the next six keys replace its values
encoder_width: null
encoder_layers: null
width: null
latent_size: null
num_q: null
task_size: null
dropout: 0.01
episodic: null  # null learns terminations wherever the task can have them
horizon: 3
discount: null  # null derives it from each task's time limit
rho: null  # null is 0.5, and 0.7 if episodic
consistency_weight: 20.0
reward_weight: 0.1
value_weight: 0.1
termination_weight: 1.0
entropy_weight: 1.0e-4
cloning_weight: 0.0  # holds the prior near the planner's actions, which the paper does not do
lr: 3.0e-4
lr_decay: false
encoder_lr_scale: 0.3
max_grad_norm: 20.0
target_rate: 0.01
mpc: ${oc.select:mpc,true}  # false acts from the prior
iterations: 6
samples: 512
prior_samples: 24
elites: 64
temperature: 0.5
min_std: 0.05
max_std: 2.0
random_shift: null  # of images, in pixels; null is the paper's 3
normalize_observations: false  # by their running moments, which the paper does not do
