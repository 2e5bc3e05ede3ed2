"""Turning a checkpoint back into a policy or a model's weights."""

import importlib

import torch

from voltrl.core.algorithm import Algorithm
from voltrl.core.checkpoint import Checkpoint, PathLike, read_checkpoint
from voltrl.core.console import say
from voltrl.core.policy import Policy
from voltrl.core.spec import Spec
from voltrl.errors import UserError, require


def load_policy(path: PathLike) -> Policy:
    return policy_of(read_checkpoint(path))


def policy_of(checkpoint: Checkpoint) -> Policy:
    header = checkpoint["voltrl"]
    with torch.random.fork_rng(devices=[]):  # the initial weights are thrown away, so they cost the caller no draws
        algorithm = _algorithm_class(header["algorithm"])(Spec.from_dict(header["spec"]), **header["arguments"])
    policy = algorithm.policy()
    policy.load_state_dict(header["policy"])
    return policy.eval().requires_grad_(False)


def load_weights(model: Algorithm, path: PathLike) -> None:
    """Give `model` the weights, targets and normalisers of a checkpoint, and nothing else of its run."""
    checkpoint = read_checkpoint(path)
    spec = Spec.from_dict(checkpoint["voltrl"]["spec"])
    require(spec == model.spec, f"{path} is for other spaces or action bounds: {spec}. This task has {model.spec}.")
    saved, wanted = checkpoint.get("state_dict", {}), model.state_dict()
    origin = f"It was saved by {checkpoint['voltrl']['algorithm']} with {checkpoint['voltrl']['arguments']}."
    for name, tensor in wanted.items():
        require(name in saved, f"{path} has no weights for {name}.\n{origin}")
        require(
            saved[name].shape == tensor.shape,
            f"{name} has shape {list(saved[name].shape)} in {path}, but {list(tensor.shape)} here.\n{origin}",
        )
    model.load_state_dict({name: saved[name] for name in wanted})
    say(f"Starting from the weights of {path}.")
    for key, value in checkpoint["voltrl"]["arguments"].items():
        if model.hparams.get(key, value) != value:
            say(f"They were trained with model.{key}={value}, which is now {model.hparams[key]}.")


def _algorithm_class(name: str) -> type[Algorithm]:
    module, _, attribute = name.rpartition(".")
    require(not module.endswith(".__main__"), f"The checkpoint names {name}, which is not a voltrl algorithm.")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UserError(f"The checkpoint needs the class {name} ({error}). Put its module on PYTHONPATH.") from None
    is_algorithm = isinstance(found, type) and issubclass(found, Algorithm)
    require(is_algorithm, f"The checkpoint names {name}, which is not a voltrl algorithm.")
    return found
