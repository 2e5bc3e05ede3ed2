defaults:
  - default
  - _self_

rewards:
  _target_: voltrl.algorithms.gac.RewardFiles
imitation:
  _target_: voltrl.algorithms.gac.Imitation
  expert: auto  # a checkpoint, for evaluation only; auto takes the one behind a -local dataset
  video: ${video}
