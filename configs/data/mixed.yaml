defaults:
  - /reading/default@_here_
  - /collecting/default@_here_
  - _self_

_target_: voltrl.data.MixedDataModule
dataset: ???  # a name, a path, or a list of them
dataset_fraction: 0.5
strict: true  # false trains on data that seems to be misread or has other rewards, with a note
