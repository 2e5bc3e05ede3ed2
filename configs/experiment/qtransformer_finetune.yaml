# @package _global_
# Q-Transformer goes on in its environment from init_from=FILE, on a mix of its dataset and new episodes
defaults:
  - override /model: qtransformer
  - override /data: qtransformer_online

# The task, the dataset and the model are those of the run that init_from comes from, but for what is set here.
inherit: [env.*, model.*, data.*, "!model.exploration", "!model.lr", "!data.env_steps", "!data.batch_size", "!data.eval_every", "!data.storage", "!data.strict"]
env:
  id: Hopper-v4
env_steps: 104000
model:
  exploration: 0.03
data:
  dataset_fraction: 0.1
  num_envs: 16
  warmup_steps: 4000
  updates_per_step: 0.1
  eval_every: 2000
