warmup_steps: 20
warmup_updates: 4
capacity: 10000
