"""Checkpoints of the reference implementation, nicklashansen/tdmpc2: `{"model": state_dict}` and nothing else.

The released files stack the Q networks' tensors as `_Qs.params.0` to `.9`. Later code names them by layer.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from voltrl.algorithms.tdmpc2.module import TDMPC2
from voltrl.core import Box, EnvConfig, Spec, Task
from voltrl.envs import env_spec
from voltrl.errors import UserError, require

ALGORITHM = TDMPC2

_PARTS = ("weight", "bias", "ln.weight", "ln.bias")
_HEADS = {
    "_encoder.state": "encoder",
    "_dynamics": "dynamics",
    "_reward": "reward",
    "_pi": "prior",
    "_termination": "termination",
}
_ENSEMBLES = {"_Qs.params": "model.q", "_target_Qs.params": "target_q.network", "_target_Qs_params": "target_q.network"}


def recognizes(content: Any) -> bool:
    weights = content.get("model") if isinstance(content, dict) else None
    return isinstance(weights, dict) and {"_dynamics.0.weight", "_pi.0.weight"} <= weights.keys()


def arguments(content: dict[str, Any], path: object) -> dict[str, Any]:
    """The constructor's arguments that the tensors' shapes decide."""
    weights = _renamed(content["model"], path)
    found = {
        "width": len(weights["model.dynamics.0.weight"]),
        "latent_size": len(weights["model.dynamics.2.weight"]),
        "num_q": len(weights["model.q.weight.0"]),
        "episodic": "model.termination.0.weight" in weights,
    }
    if layers := sum(bool(re.fullmatch(r"model\.encoder\.\d+\.weight", name)) for name in weights):
        found |= {"encoder_layers": layers, "encoder_width": len(weights["model.encoder.0.weight"])}
    if "model.embedding" in weights:
        found["task_size"] = weights["model.embedding"].shape[1]
    return found


def convert(
    content: dict[str, Any],
    path: object,
    spec: Spec | None = None,
    *,
    env: EnvConfig | str | None = None,
    action_sizes: Sequence[int] | None = None,
    **settings: Any,
) -> TDMPC2:
    """The file does not hold its tasks. `spec` or `env` give them, or `action_sizes` what is needed of them."""
    weights, masks = _renamed(content["model"], path), content["model"].get("_action_masks")
    stored_sizes = None if masks is None else masks.sum(1).long().tolist()
    spec = spec or (None if env is None else env_spec(env))
    if spec is not None:
        action_sizes = [task.spec.action.size for task in spec.tasks]
    own = _spec_of(weights, path, action_sizes if stored_sizes is None else stored_sizes, is_checked=spec is None)
    if spec is None:
        spec = own
        require(
            not settings.get("mpc", True) or settings.get("discount") is not None,
            f"{path} does not hold its task's time limit, from which the planner's discount follows.\n"
            'Name the task, as in env="dmc/cheetah-run". Or give discount=, or mpc=False.',
        )
    _require_fit(own, spec, path)
    with torch.random.fork_rng(devices=[]):
        algorithm = TDMPC2(spec, **(arguments(content, path) | settings))
    try:
        algorithm.load_state_dict({**weights, "scale": algorithm.scale})
    except RuntimeError as error:
        raise UserError(
            f"{path} is not a whole TD-MPC2 model of these sizes: {' '.join(str(error).split())[:400]}"
        ) from None
    algorithm.model.limit_embeddings()
    return algorithm


def _renamed(saved: dict[str, Any], path: object) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in saved.items():
        if name == "_task_emb.weight":
            weights["model.embedding"] = tensor
        elif match := re.fullmatch(r"_encoder\.rgb\.(\d)\.(\w+)", name):
            weights[f"model.encoder.convolutions.{int(match[1]) - 2}.{match[2]}"] = tensor
        elif (match := re.fullmatch(r"(.+?)\.(\d+)(?:\.(.+))?", name)) and match[1] in _HEADS:
            weights[f"model.{_HEADS[match[1]]}.{match[2]}.{match[3]}"] = tensor
        elif match and match[1] in _ENSEMBLES:
            layer, part = (match[2], match[3]) if match[3] else (int(match[2]) // 4, _PARTS[int(match[2]) % 4])
            weights[f"{_ENSEMBLES[match[1]]}.{part.replace('.', '_')}.{layer}"] = tensor
    needed = {"model.dynamics.2.weight", "model.prior.2.weight", "model.q.weight.0"}
    has_encoder = weights.keys() & {"model.encoder.0.weight", "model.encoder.convolutions.0.weight"}
    require(needed <= weights.keys() and has_encoder, f"{path} is not a whole TD-MPC2 model. Get it again.")
    return weights


def _spec_of(weights: dict[str, Tensor], path: object, action_sizes: Sequence[int] | None, is_checked: bool) -> Spec:
    """The spaces that the tensors imply. Every task is given the padded observations, as its own size is not known."""
    action = Box.unit(len(weights["model.prior.2.weight"]) // 2)
    count, task_size = weights["model.embedding"].shape if "model.embedding" in weights else (0, 0)
    if "model.encoder.0.weight" in weights:
        spec = Spec(Box((weights["model.encoder.0.weight"].shape[1] - task_size,)), action)
    else:
        spec = Spec(Box((weights["model.encoder.convolutions.0.weight"].shape[1], 64, 64), "uint8"), action)
    sizes = list(action_sizes or [])
    if len(sizes) != count or not all(0 < size <= action.size for size in sizes):
        require(
            not is_checked,
            f"{path} is for {count} tasks, and does not hold their names or action sizes.\n"
            f'Give the task set, such as env="mt30", or action_sizes=[…]: {count} numbers from 1 to {action.size}.'
            if count
            else f"{path} is for a single task, so it takes no action_sizes.",
        )
        sizes = [action.size] * count
    return replace(
        spec, tasks=tuple(Task(f"task {n}", replace(spec, action=Box.unit(size))) for n, size in enumerate(sizes))
    )


def _require_fit(own: Spec, spec: Spec, path: object) -> None:
    def outline(of: Spec) -> tuple[Any, ...]:
        is_image = getattr(of.observation, "dtype", "") == "uint8"
        observation = of.observation if is_image else of.feature_size
        return observation, isinstance(of.action, Box) and of.action.size, [task.spec.action.size for task in of.tasks]

    fix = "the task set that it was trained on, such as mt30, mt80 or FILE.yaml" if own.tasks else "its task"
    if getattr(own.observation, "dtype", "") == "uint8":
        fix += ", with env.obs=pixels env.frame_stack=3"
    sizes = f" Its tasks' action sizes are {outline(own)[2]}." if str(own) == str(spec) else ""
    require(
        outline(own) == outline(spec),
        f"{path} is for {own}, and the environment has {spec}.{sizes}\nSet env.id to {fix}.",
    )
