defaults:
  - _self_
  - hydra: default

runs: runs  # A folder with runs anywhere under it, or a list of folders.
