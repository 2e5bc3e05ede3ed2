id: auto  # a Gymnasium id or my_module:MyEnv-v0; auto takes the dataset's or checkpoint's; null skips evaluation
kwargs: {}  # for the environment's constructor: +env.kwargs.NAME=VALUE
max_episode_steps: null  # null keeps the registered time limit
reference_returns: null  # [random, expert], which score 0 and 100; null takes D4RL's where there are some
