# How single steps are drawn from a replay. See docs/replay.md.
n_step: 1  # a target adds up so many rewards before it bootstraps
prioritized: false  # draws steps with large TD errors more often
priority_exponent: 0.6
importance_exponent: 0.4  # rises to 1 over the run
her: false  # hindsight goals, for an environment with compute_reward
her_fraction: 0.8
her_keeps_ends: false  # true if episodes terminate, but never because a goal was reached
