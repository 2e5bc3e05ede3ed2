"""Rewards on disk: voltrl's own files, GAC's checkpoints, and the reference's `reward_step_N.pt`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from voltrl.algorithms.gac.reward import Reward
from voltrl.checkpoint.format import PathLike, as_checkpoint, read_content, write_tensors
from voltrl.checkpoint.migrations import upgrade_reward
from voltrl.checkpoint.networks import building_for
from voltrl.core import Box, EnvConfig, Spec
from voltrl.core.reading import actor_and_critic, settled
from voltrl.encoders import Encoding, ObservationEncoder
from voltrl.envs import env_spec
from voltrl.errors import UserError, require
from voltrl.system.imports import load_class

FORMAT_VERSION = 2


def save_reward(reward: Reward, path: Path, updates: int, env: EnvConfig | None) -> None:
    weights = {name: tensor.cpu() for name, tensor in reward.network.state_dict().items()}
    header = {"format": FORMAT_VERSION, "spec": settled(reward.spec).to_dict(), "updates": updates}
    if reward.spec != reward.encoder.spec:
        header["critic_keys"] = list(reward.encoder.spec.parts)
    header |= {"env": env and env.to_dict(), "is_learned": bool(reward.is_learned), "class": reward.class_name}
    if not reward.encoder.is_plain:
        encoding, tensors = reward.encoder.encoding, reward.encoder.state_dict()
        header |= {"encoding": asdict(encoding), "encoder": {name: tensor.cpu() for name, tensor in tensors.items()}}
        header["networks"] = encoding.networks(reward.spec)
    write_tensors(path, {"voltrl_reward": {**header, **reward.arguments, "weights": weights}})


def load_reward(path: PathLike, env: EnvConfig | str | None = None) -> Reward:
    return reward_of(read_content(path), path, None if env is None else env_spec(env)).requires_grad_(False)


def is_reward_file(content: Any) -> bool:
    return isinstance(content, dict) and ("voltrl_reward" in content or "reward_params" in content)


def reward_of(content: Any, path: object, spec: Spec | None) -> Reward:
    """`spec` is the task's, if there is one. The reference's files need it, as they hold no spaces."""
    saved = unpack(content, path)
    if saved["spec"] is None:
        if spec is None:
            raise UserError(f'{path} does not hold its spaces. Name its task: load_reward(path, "dmc/walker-walk").')
        inputs = saved["weights"]["output.0.weight"].shape[1]
        require(
            isinstance(spec.action, Box) and inputs == spec.feature_size + spec.action.size,
            f"{path} is a reward of {inputs} observation and action values, and this task has {spec}.",
        )
    else:
        own = Spec.from_dict(saved["spec"])
        require(spec in (None, own), f"{path} is for other spaces or action bounds: {own}. This task has {spec}.")
        spec = own
    with torch.random.fork_rng(devices=[]), building_for(saved):
        reads = actor_and_critic(spec, None, saved.get("critic_keys"))[1]
        encoder = ObservationEncoder(reads, Encoding(**saved.get("encoding", {"encoder": "mlp"})), normalized=True)
        kind = load_class(saved["class"], nn.Module, f"{path} names it.") if saved.get("class") else Reward
        reward = kind(spec, saved["network"], saved["kwargs"], encoder.requires_grad_(False).eval())
    try:
        encoder.load_state_dict(saved.get("encoder", {}))
        reward.network.load_state_dict(saved["weights"])
    except RuntimeError as error:
        raise UserError(f"The weights in {path} do not fit their network. {error}") from None
    reward.is_learned.fill_(saved.get("is_learned", True))
    return reward


def unpack(content: Any, path: object) -> dict[str, Any]:
    """The `spec`, `network`, `kwargs` and `weights` of any of the three kinds of file."""
    if isinstance(content, dict) and "reward_params" in content:
        weights = content["reward_params"].get("irl_reward", {})
        require("output.0.weight" in weights, f"{path} has no reward_params.irl_reward.output.0.weight.")
        return {"spec": None, "network": None, "kwargs": {"width": len(weights["output.0.weight"])}, "weights": weights}
    if is_reward_file(content):
        saved = content["voltrl_reward"]
        require(saved["format"] <= FORMAT_VERSION, f"{path} comes from a newer release: upgrade voltrl.")
        upgrade_reward(saved)
        return saved
    header, prefix = as_checkpoint(content, str(path))["voltrl"], "reward.network."
    weights = {k.removeprefix(prefix): v for k, v in content.get("state_dict", {}).items() if k.startswith(prefix)}
    require(weights, f"{path} holds no learned reward. Give a GAC run's reward.pt, or one of its checkpoints.")
    network = header["arguments"].get("reward_network")
    kwargs = header["arguments"].get("reward_kwargs") if network else {"width": len(weights["output.0.weight"])}
    encoder = {k.removeprefix("encoder."): v for k, v in content["state_dict"].items() if k.startswith("encoder.")}
    encoding = {key: value for key, value in header["arguments"].items() if key in asdict(Encoding())}
    saved = {"spec": header["spec"], "network": network, "kwargs": kwargs, "weights": weights, "encoder": encoder}
    saved |= {"critic_keys": header["arguments"].get("critic_keys"), "class": header.get("reward_class")}
    return saved | {"encoding": encoding, "networks": header.get("networks", {})}
