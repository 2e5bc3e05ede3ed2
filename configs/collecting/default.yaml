# How a replay is filled and kept. See docs/replay.md.
env_steps: ${env_steps}
num_envs: 1
warmup_steps: 1000
warmup_updates: 0
updates_per_step: 1.0
capacity: 1000000
storage: memory  # of the simulator's device; or host, disk or device
rewards: null  # changes the rewards that are learned from, as in {scale: 0.1, shift: -1} or {sparse_at: 0.5}
batch_size: 256
eval_every: 1000  # updates
