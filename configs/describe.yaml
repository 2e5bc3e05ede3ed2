defaults:
  - _self_
  - reading/default@data
  - env: default
  - hydra: default

dataset: null  # A name, a path, or a list of them.
json: false  # Prints one JSON object in place of the text.
seed: 0  # The seed for data.select=random.
actions: null  # Short for data.actions.
trust: false  # Lets a checkpoint or a dataset name Python files, wrappers and paths that you have never used.
data:
  actions: null  # Whether whole-number actions are discrete or continuous, if no space says so.
  action_bounds: null  # [LOW,HIGH] of the actions, if no space says so. Each is a number or a list.
