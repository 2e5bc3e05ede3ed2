import os
import sys
from pathlib import Path

import pytest

from support import shell

TESTS = """
import system_libraries

system_libraries.LIBRARIES.update(Absent=("raise ImportError", "libabsent"), Present=("pass", "libpresent"))

def test_without_its_library():
    raise OSError("cannot open libabsent")

def test_with_its_library():
    raise OSError("libpresent gave a wrong answer")

def test_of_something_else():
    assert 1 == 2
"""


@pytest.mark.parametrize(("options", "counts"), [([], "2 failed, 1 skipped"), (["--require-libraries"], "3 failed in")])
def test_only_a_failure_for_want_of_a_library_is_skipped_and_ci_skips_none(options, counts):
    Path("test_some.py").write_text(TESTS)
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = shell([sys.executable, "-m", "pytest", "-p", "system_libraries", *options], env=variables).stdout
    assert counts in output
    assert ("lacks Absent. To get them back, run: make system-libraries" in output) == (not options)
