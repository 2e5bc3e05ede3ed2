num_envs: 4
length: 8
epochs: 2
