"""Only a reset shows whether an environment has an action mask in its info, and the spec must know that beforehand.

A reset can leave traces in a simulator, so a spare one is reset. A run first calls `env_spec`, whose simulator is a
spare one anyway. Its answer is kept, so that `make_envs` need not build another.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

from voltrl.core.env_config import EnvConfig
from voltrl.core.spec import MASK
from voltrl.envs.protocol import BatchedEnv
from voltrl.envs.suites.defaults import suite_of
from voltrl.envs.suites.procgen_levels import is_procgen
from voltrl.errors import require

_ANSWERS: dict[tuple[str, int], tuple[bool, EnvConfig]] = {}
"""The config is kept with each answer, so that the `id` in its key cannot pass to another object."""


def settle_masks(envs: BatchedEnv, make_spare: Callable[[], BatchedEnv] | None) -> None:
    """Have `envs` use the masks in their info, if there are any. Without `make_spare`, they are the spare ones."""
    config, is_required = envs.config, envs.config.action_masks
    if is_required is False or envs.spec.has_mask:
        return
    if (
        envs.spec.action.choices and may_have_masks(config) and not config.id.startswith("envpool/")
    ):  # that declares them
        key = repr(config.to_dict()), id(getattr(config, "make", None))
        if make_spare is None or key not in _ANSWERS:
            _ANSWERS[key] = _has_info_mask(nullcontext(envs) if make_spare is None else make_spare()), config
        if _ANSWERS[key][0]:
            return envs.use_info_masks()
    cause = "gives no action mask" if envs.spec.action.choices else "has no discrete action to mask"
    require(
        not is_required,
        f"env.action_masks=true, but {config.id} {cause}. A mask is the {MASK} key of the observation or of the info, "
        "also after a reset, or comes from an action_masks() method.\nGive one of those, or set env.action_masks=null.",
    )


def may_have_masks(config: EnvConfig) -> bool:
    return not (is_procgen(config) or (suite_of(config) is not None and not config.wrappers))


def _has_info_mask(spare: AbstractContextManager[BatchedEnv]) -> bool:
    """Offline training may never reset the environment. So a reset that fails is left for the real one to report."""
    with spare as envs, nullcontext() if envs.config.action_masks else suppress(Exception):
        return MASK in envs.first_info()
    return False
