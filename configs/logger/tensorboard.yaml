_target_: voltrl.callbacks.loggers.tensorboard_logger
