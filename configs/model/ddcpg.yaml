defaults:
  - dcpg
  - _self_

_target_: voltrl.algorithms.dcpg.DDCPG
dynamics_weight: 1.0
