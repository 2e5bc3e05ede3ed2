"""Commands in processes of their own. The fork server saves each the seconds that its imports would take."""

import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

from voltrl.cli.main import main
from voltrl.cli.run import launch


class Job:
    """Runs `voltrl WORDS` with these further environment variables, as the leader of a new process group."""

    def __init__(self, words, **variables):
        self.logs = Path(tempfile.mkdtemp(prefix="job-", dir=Path.cwd().parent))
        for name in ("stdout", "stderr"):
            (self.logs / name).touch()
        context = launch.process_context()
        arguments = (words, {**os.environ, **variables}, self.logs, context.get_start_method())
        self.process = context.Process(target=_run, args=arguments)
        self.process.start()
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()

    @property
    def stdout(self):
        return (self.logs / "stdout").read_text(encoding="utf-8")

    @property
    def stderr(self):
        return (self.logs / "stderr").read_text(encoding="utf-8")

    def wait(self):
        """Return the exit status."""
        with self:
            self.process.join(200)
        return self.process.exitcode


def _run(words, variables, logs, start_method):
    os.setsid()
    os.environ.clear()
    os.environ.update(variables)
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    if start_method == "forkserver":  # this process computes nothing before it starts its ranks
        launch.START_METHOD = "fork"
    main(words)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
