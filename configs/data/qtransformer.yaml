_target_: voltrl.algorithms.qtransformer.QTransformerDataModule
dataset: hopper-medium-local  # a name or a path
generated_steps: null  # the size of a -local dataset; null is 100,000
batch_size: 128
eval_every: 1000  # updates
