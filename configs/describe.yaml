defaults:
  - _self_
  - reading/default@data
  - env: default
  - hydra: default

dataset: null  # a name, a path, or a list of them
json: false
seed: 0  # for data.select=random
actions: null  # short for data.actions
data:
  actions: null  # what whole-number actions are, where no space says so: discrete or continuous
