# How a dataset is read. null leaves it to the file and the environment. See docs/datasets.md.
columns: {}  # where the usual spellings fail: +data.columns.observations=KEY
episode_length: null  # the time limit that the data was recorded with
terminals: null  # what a flagged end is: terminate, truncate or continue
action_units: null  # env, or normalized to [-1, 1]
num_episodes: null  # keep only this many
select: null  # which: first (the default), random or best
select_seed: null  # of a random selection; null is the run's seed
storage: null  # memory or disk; null keeps large data on disk
generated_steps: null  # the size of a -local dataset; null is 100,000
