defaults:
  - encoding
  - _self_

_target_: voltrl.algorithms.fql.FQL
width: 512
layers: 4
lr: 3.0e-4
lr_decay: false
discount: 0.99
alpha: 10.0  # higher follows the data, and lower the critic; tune it for each task
chunk: 1  # chooses so many actions at once
candidates: null  # N replaces the actor with the best of N draws from the flow
target_candidates: null  # a smaller N for the target, which is quicker
normalize_q: false  # true makes alpha independent of the rewards' scale
reward_shift: 0.0
error: squared  # or cross_entropy, where the only reward is at most 1 and ends the episode
flow_steps: 10
target_value: mean  # or min, of the two critics
target_rate: 0.005
standardize: false  # scales states by the dataset's mean and deviation
ignored_inputs: null  # positions in the state's vector that no network sees, as in [6,7,8]
frequency: null  # ω gives the flow sin ωs and cos ωs beside the state s
random_shift: null  # of images, in pixels; null is 1/21 of their side
