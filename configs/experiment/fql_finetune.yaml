# @package _global_
# Flow Q-learning goes on in its environment from init_from=FILE, on a mix of its dataset and new episodes
defaults:
  - override /model: fql
  - override /data: finetune

# The task, the dataset and the model are those of the run that init_from comes from, but for what is set here.
inherit: [env.*, model.*, data.*, "!data.env_steps", "!data.eval_every", "!data.storage", "!data.strict"]
env:
  id: Hopper-v4
env_steps: 21000
