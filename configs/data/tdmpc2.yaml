_target_: voltrl.algorithms.tdmpc2.TDMPC2DataModule
env_steps: ${env_steps}
num_envs: 1
warmup_steps: null  # random actions; null is five episodes, and at least 1,000
warmup_updates: null  # made at once after the warm-up; null is as many as its steps
updates_per_step: 1.0
capacity: 1000000
storage: memory  # of the simulator's device; or host, disk or device
rewards: null  # changes the rewards that are learned from, as in {scale: 0.1, shift: -1} or {sparse_at: 0.5}
batch_size: 256
eval_every: 50000  # updates
