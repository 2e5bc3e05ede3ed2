# For the _paper recipes on D4RL's data. Its hand tasks are played in their relatives from Gymnasium-Robotics.
defaults:
  - default
  - _self_

id: ${for_data:pen-*-v1,AdroitHandPen-v1,door-*-v1,AdroitHandDoor-v1,hammer-*-v1,AdroitHandHammer-v1,relocate-*-v1,AdroitHandRelocate-v1,Hopper-v4}
max_episode_steps: ${for_data:pen-*-v1,${for_env:AdroitHandPen-v1,100},null}  # D4RL's limit, which the reference returns are for
