width: 16
reward_width: 4
reward_every: 2
head_start: 4
reward_stop: 24
