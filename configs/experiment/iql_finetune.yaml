# @package _global_
# Implicit Q-learning goes on in its environment from init_from=FILE, on a mix of its dataset and new episodes
defaults:
  - override /model: iql
  - override /data: finetune

# The task, the dataset and the model are those of the run that init_from comes from, but for what is set here.
inherit: [env.*, model.*, data.*, "!model.actor_lr_decay", "!data.env_steps", "!data.eval_every", "!data.storage", "!data.strict"]
env:
  id: Hopper-v4
env_steps: 21000
model:
  actor_lr_decay: false
