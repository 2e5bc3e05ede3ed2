defaults:
  - /reading/default@_here_
  - /collecting/default@_here_
  - _self_

_target_: voltrl.data.MixedDataModule
dataset: ???  # a name, a path, or a list of them
dataset_fraction: 0.5
n_step: 1  # a target adds up so many rewards before it bootstraps
weights: null  # each listed dataset's share of the samples, as in [3,1]; null draws every step alike
strict: true  # false trains on data that seems to be misread, with a note
