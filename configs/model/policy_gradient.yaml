# The settings that ppo, daac, ppg, dcpg and ddcpg share
defaults:
  - encoding
  - _self_

encoder: impala  # for images; encoding.yaml lists the others
conv_layers: small  # of conv; or nature, which is DQN's network
width: 256
shared_encoder: null  # null leaves it to the method
discount: 0.999
gae_lambda: 0.95
clip: 0.2
entropy_weight: 0.01
lr: 5.0e-4
lr_decay: false
anneal: false  # lowers lr and clip to 0, in a line
max_grad_norm: 0.5
normalize_rewards: true
normalize_observations: false
greedy: false  # in evaluation
recurrent: false  # PPO remembers the episode, with a GRU
memory_size: 128
sequence_length: 32  # of a recurrent agent's training
