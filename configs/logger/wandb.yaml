_target_: voltrl.callbacks.loggers.wandb_logger
project: voltrl
entity: null
name: ${experiment}-seed${seed}
group: null
offline: null  # null: online if wandb has a login, otherwise offline
