defaults:
  - encoding
  - _self_

_target_: voltrl.algorithms.qtransformer.QTransformerBC
bins: 32
history: 1
chunk: 1  # chooses so many actions at once
width: 64
layers: 2
heads: 4
dropout: 0.1
dueling: false
step_embeddings: 1000
rotary_base: 10000.0
standardize: true
ignored_inputs: null  # positions in the state's vector that the network does not see, as in [6,7,8]
lr: 1.0e-3
weight_decay: 1.0e-4
warmup_fraction: 0.1
max_grad_norm: 1.0
exploration: 0.0
temperature: 0.0
image_tokens: 4
random_shift: null  # of images, in pixels; null is 1/21 of their side
