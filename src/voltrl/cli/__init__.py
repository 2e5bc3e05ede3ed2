"""The command line: the only part of voltrl that knows Hydra."""
