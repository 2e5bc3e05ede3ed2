defaults:
  - encoding
  - _self_

_target_: voltrl.algorithms.dreamer.DreamerV3
size: 200m  # 1m, 12m, 25m, 50m, 100m, 200m or 400m; the next five keys replace its values
state_size: null
width: null
depth: null
latents: null
classes: null
horizon: 15
discount: 0.996996996996997  # 1 − 1/333
td_lambda: 0.95
free_nats: 1.0
reconstruction_weight: 1.0
reward_weight: 1.0
continuation_weight: 1.0
dynamics_weight: 1.0
representation_weight: 0.1
replay_critic_weight: 0.3
entropy_weight: 3.0e-4
target_rate: 0.02
range_rate: 0.01
lr: 4.0e-5
lr_warmup: 1000
lr_decay: false
adaptive_clip: 0.3
