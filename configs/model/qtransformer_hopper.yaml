# The first value is for hopper-mixed-local. Any other dataset gets the second, which is the class's default.
# The paper's n-step return carries a value ten steps at once, so that the conservative term, which shrinks it at each
# backup, does not hide a fall that is a hundred steps away.
defaults:
  - qtransformer
  - _self_

dropout: ${for_data:hopper-mixed-local,0.0,0.1}
step_embeddings: ${for_data:hopper-mixed-local,1,1000}
discount: ${for_data:hopper-mixed-local,0.997,0.99}
conservative_weight: ${for_data:hopper-mixed-local,0.15,1.0}
n_step: ${for_data:hopper-mixed-local,10,1}
skip_dimensions: ${for_data:hopper-mixed-local,true,false}
target_rate: ${for_data:hopper-mixed-local,0.02,0.01}
