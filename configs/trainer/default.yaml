_target_: pytorch_lightning.Trainer
accelerator: auto  # CUDA if there is one, otherwise the CPU
devices: 1
num_nodes: 1
strategy: auto
precision: 32  # or bf16-mixed, 16-mixed
max_steps: -1  # updates
log_every_n_steps: 100
enable_model_summary: false
