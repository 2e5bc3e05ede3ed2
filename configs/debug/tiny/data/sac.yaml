warmup_steps: 20
capacity: 10000
num_envs: 1
