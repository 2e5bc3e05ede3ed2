defaults:
  - /reading/default@_here_
  - /collecting/default@_here_
  - _self_

_target_: voltrl.data.MixedDataModule
dataset: ???  # a name, a path, or a list of them
dataset_fraction: 0.5
n_step: 1  # a target adds up so many rewards before it bootstraps
strict: true  # false trains on data that seems to be misread, with a note
