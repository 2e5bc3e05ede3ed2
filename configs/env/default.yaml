id: auto  # A Gymnasium id, my_module:MyEnv-v0, dmc/…, metaworld/…, atari/…, procgen/…, envpool/… or a task set. auto takes the dataset's or the checkpoint's, and null skips evaluation.
kwargs: {}  # Arguments for the environment's constructor, as in +env.kwargs.NAME=VALUE.
max_episode_steps: null  # The time limit in simulator steps. null keeps the registered one.
reference_returns: null  # [random,expert], the returns that score 0 and 100. null takes the usual ones, if any.
entry_point: null  # The class to build if the id is not registered, as my_module:MyEnv.
wrappers: null  # Wrappers to apply in order, as in [{entry_point:'gymnasium.wrappers:ClipAction',kwargs:{}}].
action_repeat: null  # Holds each action for so many steps. null is 4 for Atari, 2 for dmc/ and metaworld/, and otherwise 1.
obs: null  # What the agent observes: state (the default), pixels or both.
image_size: null  # The side of rendered images, where null is 64. Without those, it resizes the environment's own.
frame_stack: null  # How many of the latest observations are joined. null is 4 for Atari, and otherwise 1.
action_masks: null  # null uses the environment's action masks if it has any. true requires them, and false ignores them.
tasks: null  # A list of ids makes this a task set.
num_levels: null  # The number of Procgen levels to train on. null is 200, and 0 is all.
start_level: null  # The first of those Procgen levels. null is 0.
difficulty: null  # Procgen's difficulty: easy (the default) or hard. Some games have extreme or memory.
autoreset_mode: null  # When a vector environment resets a copy: SAME_STEP, NEXT_STEP or DISABLED. null reads its metadata.
final_obs: null  # With previous, the observation before stands in for a final one that a batched simulator does not give.
action_bounds: null  # [LOW,HIGH] narrows each continuous action, as for a simulator that declares no bounds.
workers: null  # The number of processes that step each device's environments. null or 0 uses the main process.
