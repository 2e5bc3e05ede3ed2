num_envs: 4
length: 8
aux_epochs: 3
