"""Lets `init_from=` take a reward file, ours or the reference's. It gives θ, and leaves the other weights new."""

from dataclasses import replace
from typing import Any, NoReturn

from voltrl.algorithms.gac.module import GAC
from voltrl.algorithms.gac.reward_file import is_reward_file, reward_of, unpack
from voltrl.core import Spec
from voltrl.core.reading import settled
from voltrl.errors import UserError, require
from voltrl.system.console import say

ALGORITHM = GAC


def recognizes(content: Any) -> bool:
    return is_reward_file(content)


def arguments(content: dict[str, Any], path: object) -> dict[str, Any]:
    saved = unpack(content, path)
    own = {"reward_kwargs": saved["kwargs"]} if saved["network"] else {"reward_width": saved["kwargs"]["width"]}
    own |= {"critic_keys": saved["critic_keys"]} if saved.get("critic_keys") else {}
    return {"reward_network": saved["network"], **own, **saved.get("encoding", {})}


def environment(content: dict[str, Any]) -> dict[str, Any] | None:
    return unpack(content, "The reward").get("env")


def initialize(model: Any, content: dict[str, Any], path: object) -> None:
    """The model may be a project's own copy of GAC."""
    require(hasattr(model, "q_gradient"), f"{path} holds a reward. Train on it with experiment=gac.")
    saved = reward_of(content, path, model.spec)
    spec = replace(saved.spec, privileged_keys=model.spec.privileged_keys)  # the actor is a new one
    model.take_spaces_from({**unpack(content, path), "spec": settled(spec).to_dict()})
    shapes = [{name: tensor.shape for name, tensor in reward.state_dict().items()} for reward in (saved, model.reward)]
    require(
        shapes[0] == shapes[1]
        and saved.encoder.spec == model.encoder.spec
        and saved.arguments["network"] == model.reward.arguments["network"],
        f"{path} is for a model with {arguments(content, path)}. Leave those settings out.",
    )
    model.reward.load_state_dict(saved.state_dict())
    say(f"Starting from the reward in {path}, with a new policy.")


def convert(content: dict[str, Any], path: object, spec: Spec | None = None) -> NoReturn:
    raise UserError(f"{path} holds a reward, and no policy. voltrl.load_reward opens it, and init_from= trains on it.")
