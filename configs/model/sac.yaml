_target_: voltrl.algorithms.sac.SAC
width: 256
layers: 2
lr: 3.0e-4
discount: 0.99
target_rate: 0.005
target_every: 1
initial_temperature: 0.1
