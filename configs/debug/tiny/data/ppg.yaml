num_envs: 4
length: 8
aux_every: 2
aux_epochs: 1
aux_batch_size: 16
aux_length: 4
