defaults:
  - /reading/default@_here_
  - _self_

_target_: voltrl.algorithms.tdmpc2.TDMPC2OfflineDataModule
dataset: ???  # a name, a path, or a list of them
actions: null  # whole-number actions with no environment are discrete or continuous; null guesses
action_bounds: null  # [LOW,HIGH] with no environment, each a number or a list; null takes the data's range
strict: true  # false trains on data that seems to be misread, with a note
batch_size: 1024
eval_every: 50000  # updates
