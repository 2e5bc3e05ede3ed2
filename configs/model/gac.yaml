defaults:
  - sac
  - _self_

_target_: voltrl.algorithms.gac.GAC
reward_width: 64
reward_network: null  # my_module:MyReward; null is the paper's
reward_kwargs: {}  # for its constructor: +model.reward_kwargs.NAME=VALUE
reward_lr: 1.0e-5
reward_every: 20  # updates
reward_stop: null  # updates after which the reward is fixed
q_gradient_steps: 1
head_start: 100
