"""On-policy data: rollouts, the buffer that holds them, and the schedule of updates on them."""
