"""A command imports only the large libraries that it needs, as each takes seconds."""

import subprocess
import sys

import layouts

SCRIPT = """
import sys
from voltrl.cli.main import run

run(["--help"])
assert "torch" not in sys.modules
run(["describe", "dataset=hopper_medium-v2.hdf5"])
assert not sys.modules.keys() & {"pytorch_lightning", "tensordict", "torchrl", "torch._dynamo"}
"""


def test_help_needs_no_torch_and_describe_no_lightning():
    layouts.d4rl("hopper_medium-v2.hdf5", layouts.make_episodes([3, 4]))
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Hopper-v4" in done.stdout
