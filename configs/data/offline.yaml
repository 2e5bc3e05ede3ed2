defaults:
  - /reading/default@_here_
  - _self_

_target_: voltrl.data.OfflineDataModule
dataset: ???  # a name, a path, or a list of them
actions: null  # whole-number actions with no environment are discrete or continuous; null guesses
action_bounds: null  # [LOW,HIGH] with no environment, each a number or a list; null takes the data's range
weights: null  # each listed dataset's share of the samples, as in [3,1]; null draws every step alike
rewards: null  # changes the rewards that are learned from, as in {scale: 0.1, shift: -1} or {sparse_at: 0.5}
validation: auto  # the share of episodes to hold out; auto is the dataset's own split, or 0.1 with no environment
strict: true  # false trains on data that seems to be misread, with a note
n_step: 1  # a target adds up so many rewards before it bootstraps
batch_size: 128
eval_every: 1000  # updates
