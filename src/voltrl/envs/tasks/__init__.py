"""These small tasks need no simulator. Use one as in `env.id=voltrl.envs.tasks:Reach-v0`."""

import gymnasium

from voltrl.envs.tasks.cue import Cue
from voltrl.envs.tasks.table import Instructed, Reach

gymnasium.register("Cue-v0", Cue)
gymnasium.register("Instructed-v0", Instructed, max_episode_steps=12)
gymnasium.register("Reach-v0", Reach, max_episode_steps=20)
