defaults:
  - policy_gradient
  - _self_

_target_: voltrl.algorithms.dcpg.DAAC
advantage_weight: 0.25
value_clip: 0.2  # or null
