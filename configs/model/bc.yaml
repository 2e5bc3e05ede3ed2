defaults:
  - encoding
  - _self_

_target_: voltrl.algorithms.bc.BC
width: 256
layers: 2
lr: 3.0e-4
chunk: 1  # chooses so many actions at once
flow: false  # true fits all modes of the actions, in place of their mean
flow_steps: 10
standardize: true  # scales states by the dataset's mean and deviation
random_shift: null  # of images, in pixels; null is 1/21 of their side
