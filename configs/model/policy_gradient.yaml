# The settings that ppo, daac, ppg, dcpg and ddcpg share
defaults:
  - encoding
  - _self_

encoder: impala  # for images; encoding.yaml lists the others
conv_layers: small  # of conv; or nature, which is DQN's network
actor_keys: null  # the parts of a dict observation that the actor reads; null is all but a privileged group
critic_keys: null  # null is all
width: 256
layers: 2  # for vectors
activation: tanh  # or elu, relu or silu
initial_std: 1.0
shared_encoder: null  # null leaves it to the method
discount: 0.999
gae_lambda: 0.95
clip: 0.2
entropy_weight: 0.01
lr: 5.0e-4
lr_decay: false
anneal: false  # lowers lr and clip to 0, in a line
target_kl: null  # the learning rate follows it, as in model.target_kl=0.01
max_grad_norm: 0.5
normalize_rewards: true
normalize_observations: false
greedy: false  # in evaluation
recurrent: false  # PPO remembers the episode, with a GRU
memory_size: 128
sequence_length: 32  # of a recurrent agent's training
