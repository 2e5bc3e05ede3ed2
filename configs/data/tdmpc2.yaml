_target_: voltrl.algorithms.tdmpc2.TDMPC2DataModule
env_steps: ${env_steps}
num_envs: 1
warmup_steps: null  # random actions; null is five episodes, and at least 1,000
warmup_updates: null  # made at once after the warm-up; null is as many as its steps
updates_per_step: 1.0
capacity: 1000000
storage: memory  # or disk, or device
batch_size: 256
eval_every: 50000  # updates
