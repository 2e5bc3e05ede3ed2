max_episode_steps: 4
