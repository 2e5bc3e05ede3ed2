defaults:
  - policy_gradient
  - _self_

_target_: voltrl.algorithms.dcpg.PPG
policy_drift_weight: 1.0
