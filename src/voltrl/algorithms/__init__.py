"""One package for each algorithm: its LightningModule, networks, policy and DataModule."""
