state_size: 8
width: 8
rssm_width: 8
depth: 2
latents: 4
horizon: 3
