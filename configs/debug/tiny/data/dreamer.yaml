num_envs: 2
warmup_steps: 20
length: 4
train_ratio: 32.0
capacity: 10000
