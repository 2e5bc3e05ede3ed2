defaults:
  - /reading/default@_here_
  - _self_

_target_: voltrl.algorithms.dreamer.DreamerDataModule
env_steps: ${env_steps}
num_envs: 16
warmup_steps: null  # actions before the first update; null waits for batch_size × length windows, unless there is a dataset
random_warmup: false
warmup_updates: 0
train_ratio: 32.0  # rows trained on for each action
burst: 1  # updates made together
batch_size: 16
length: 64
across_episodes: true  # null is true unless every episode is known to hold a window, as in dm_control
fresh_first: true
replay_context: true
capacity: 5000000
storage: memory  # of the simulator's device; or host, disk or device
dataset: null  # episodes that the replay starts with
rewards: null  # changes the rewards that are learned from, as in {scale: 0.1, shift: -1} or {sparse_at: 0.5}
strict: true  # false trains on a dataset that seems to be misread, with a note
eval_every: 10000  # updates
