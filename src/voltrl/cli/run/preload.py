"""Only the fork server of `job_server.py` imports this file, which prepares what all jobs need."""

import importlib
import os
import signal
from contextlib import suppress

from voltrl.cli.run.allocator import lasting_imports
from voltrl.cli.run.job_server import SHARED_MODULES
from voltrl.system.processes import STOP_SIGNALS
from voltrl.system.source import source_of

for number in (*STOP_SIGNALS, signal.SIGUSR2):  # the server must outlast a signal to the whole process group
    signal.signal(number, lambda *_: None)
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # a library may look for GPUs without starting CUDA
with lasting_imports(), suppress(Exception):  # each job will report an import that fails
    for name in SHARED_MODULES:
        importlib.import_module(name)
    source_of(["voltrl.data"])  # each job's identity needs these digests
