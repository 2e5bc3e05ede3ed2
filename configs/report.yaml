defaults:
  - _self_
  - hydra: default

runs: null  # a folder with runs anywhere under it, or a list of folders
out: null  # the folder to write to
weights: final  # or best: each run's highest evaluation
published: null  # a CSV of curves to overlay, a folder of them, or a list
ignore: []  # settings whose differences do not make another method, such as [env_steps]
