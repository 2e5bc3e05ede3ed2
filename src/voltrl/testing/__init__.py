"""The conformance suite checks a project's own recipes. It needs pytest."""

import pytest

pytest.register_assert_rewrite("voltrl.testing.conformance", "voltrl.testing.runs")

from voltrl.testing.conformance import Conformance  # noqa: E402

__all__ = ["Conformance"]
