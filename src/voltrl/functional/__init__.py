"""Pure functions on tensors."""

from voltrl.functional.distributions import squashed_normal
from voltrl.functional.flows import flow_errors, follow_flow
from voltrl.functional.returns import lambda_return, n_step_return, returns_to_go
from voltrl.functional.schedules import warmup_cosine

__all__ = [
    "flow_errors",
    "follow_flow",
    "lambda_return",
    "n_step_return",
    "returns_to_go",
    "squashed_normal",
    "warmup_cosine",
]
