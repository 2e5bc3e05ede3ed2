evaluation:
  _target_: voltrl.callbacks.Evaluation
  episodes: 10
  num_envs: 10
  max_length: null  # actions; null cuts only an episode without a time limit, after 27,000
  variants: null  # further tasks to play, as in {moon: {kwargs: {g: 1.6}}}
video:
  _target_: voltrl.callbacks.Video
  enabled: ${video}
  size: 256
  max_frames: 1000
progress:
  _target_: voltrl.callbacks.Progress
checkpoints:
  _target_: voltrl.callbacks.Checkpoints
  every_seconds: 600
  monitor: null  # chooses best.ckpt; null is eval/return_mean, as far as the method may see it, or else a val/ error
  mode: max  # or min, for a metric such as eval/info/distance
  keep: 0  # N or all also keeps the weights of the latest N evaluations, in checkpoints/weights/
