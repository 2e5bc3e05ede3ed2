defaults:
  - policy_gradient
  - _self_

_target_: voltrl.algorithms.dcpg.DCPG
value_drift_weight: 1.0
policy_drift_weight: 1.0
