_target_: examples.iql.IQL
width: 128
lr: 1.0e-3
discount: 0.99
expectile: 0.7
inverse_temperature: 3.0
reward_scale: 0.3
target_rate: 0.02
