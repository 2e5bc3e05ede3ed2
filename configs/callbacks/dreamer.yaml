defaults:
  - default
  - _self_

dreams:
  _target_: voltrl.algorithms.dreamer.Dreams
  context: 10
  horizon: 15
  clips: 6
