_target_: voltrl.data.RolloutDataModule
env_steps: ${env_steps}
num_envs: 64
length: 256  # steps of a rollout in each environment
epochs: 3
batch_size: 2048
aux_every: null  # rollouts in a cycle, for a method with an auxiliary phase
reward_discount: 0.99
storage: memory  # of the simulator's device; or host or disk
eval_rollouts: 32  # rounded up to whole cycles
eval_every: null  # updates; replaces eval_rollouts
