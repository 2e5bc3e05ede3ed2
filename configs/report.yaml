defaults:
  - _self_
  - hydra: default

runs: null  # A folder with runs anywhere under it, or a list of folders.
out: null  # The folder to write to.
weights: final  # final ranks each run's last evaluation, and best its highest.
published: null  # A file of scores or curves to show beside yours, a folder of such files, or a list.
ignore: []  # Settings whose differences do not make another method, such as [env_steps]. [code] pools all versions of the code.
metric: null  # The column of metrics.csv to plot and rank, such as eval/success. null is the return, or success on OGBench.
lower_is_better: false  # Set it if the metric is a cost.
labels: null  # New names for methods and tasks, such as {iql:IQL,td3bc:TD3+BC}.
order: []  # The methods and tasks to show first, such as [bc,iql].
figsize: null  # [width,height] of each figure, in inches.
