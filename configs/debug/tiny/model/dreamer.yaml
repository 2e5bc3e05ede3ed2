state_size: 16
width: 8
depth: 2
latents: 4
classes: 3
horizon: 3
lr_warmup: 5
