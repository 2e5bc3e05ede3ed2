defaults:
  - qtransformer_bc
  - _self_

_target_: voltrl.algorithms.qtransformer.QTransformer
discount: 0.99
conservative_weight: 1.0
error: squared  # or cross_entropy, for sparse rewards
monte_carlo_floor: true
n_step: 1
skip_dimensions: false
target_rate: 0.01
