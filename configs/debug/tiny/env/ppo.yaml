max_episode_steps: 20
