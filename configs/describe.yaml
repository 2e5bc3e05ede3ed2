defaults:
  - _self_
  - reading/default@data
  - env: default
  - hydra: default

dataset: null  # a name, a path, or a list of them
json: false
seed: 0  # for data.select=random
