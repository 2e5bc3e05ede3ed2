"""Pure functions on tensors."""

from voltrl.functional.bins import from_bins, symexp, symlog, to_bins, two_hot_loss, two_hot_value
from voltrl.functional.distributions import (
    LOG_ROOT_TAU,
    NEVER,
    Categorical,
    Joint,
    MaskedCategorical,
    Normal,
    by_choice,
    draw_category,
    squashed_normal,
)
from voltrl.functional.flows import flow_errors, follow_flow
from voltrl.functional.returns import lambda_return, n_step_return, outer_percentiles, returns_to_go, rollout_return
from voltrl.functional.schedules import warmup_cosine, warmup_linear

__all__ = [
    "LOG_ROOT_TAU",
    "NEVER",
    "Categorical",
    "Joint",
    "MaskedCategorical",
    "Normal",
    "by_choice",
    "draw_category",
    "flow_errors",
    "follow_flow",
    "from_bins",
    "lambda_return",
    "n_step_return",
    "outer_percentiles",
    "returns_to_go",
    "rollout_return",
    "squashed_normal",
    "symexp",
    "symlog",
    "to_bins",
    "two_hot_loss",
    "two_hot_value",
    "warmup_cosine",
    "warmup_linear",
]
