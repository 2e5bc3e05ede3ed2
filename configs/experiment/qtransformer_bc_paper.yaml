# @package _global_
# Behaviour cloning at full size on the same data (downloads it)
defaults:
  - override /model: qtransformer_bc
  - override /data: qtransformer

# The settings of Marcel256/qtransformer, with the paper's 256 bins. docs/algorithms/qtransformer.md has the reasons.
env:
  id: HalfCheetah-v4
trainer:
  max_steps: 100000
data:
  dataset: halfcheetah-medium-expert-v2
model:
  bins: 256
  history: 4
  width: 256
  layers: 3
  rotary_base: 0.2
  standardize: false
callbacks:
  evaluation:
    episodes: 100
    num_envs: 100
