# For long episodes with dense rewards. The paper's n-step return carries a value ten steps at once, so that the
# conservative term, which shrinks it at each backup, does not hide a fall that is a hundred steps away.
defaults:
  - qtransformer
  - _self_

dropout: 0.0
step_embeddings: 1
discount: 0.997
conservative_weight: 0.15
n_step: 10
skip_dimensions: true
target_rate: 0.02
