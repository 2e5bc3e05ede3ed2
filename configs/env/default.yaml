# A Gymnasium id, my_module:MyEnv-v0, dmc/walker-walk, metaworld/reach, atari/pong, procgen/coinrun, envpool/ID, or a
# task set: mt30, mt80 or FILE.yaml.
id: auto  # auto takes the dataset's or checkpoint's; null skips evaluation
kwargs: {}  # for the environment's constructor: +env.kwargs.NAME=VALUE
max_episode_steps: null  # in simulator steps; null keeps the registered time limit
reference_returns: null  # [random, expert], which score 0 and 100; null takes D4RL's where there are some
entry_point: null  # my_module:MyEnv, the class to build if id is not registered
wrappers: null  # applied in order: [{entry_point: "gymnasium.wrappers:ClipAction", kwargs: {}}]
action_repeat: null  # null is 4 for atari/, 2 for dmc/ and metaworld/, and otherwise 1
obs: null  # state (the default), pixels, or both
image_size: null  # of the rendered images (null is 64), or else of the environment's own
frame_stack: null  # how many of the latest observations are joined; null is 4 for atari/, and otherwise 1
action_masks: null  # null uses the environment's action masks if it has any; true requires them; false ignores them
tasks: null  # a list of ids makes this a task set
num_levels: null  # of Procgen, to train on; null is 200, and 0 all
start_level: null  # null is 0
difficulty: null  # easy (the default) or hard; some games have extreme or memory
workers: null  # processes that step the environments, on each rank; null or 0 steps them in the main process
