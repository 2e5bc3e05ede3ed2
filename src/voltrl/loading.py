"""Turning a checkpoint back into a policy or a model's weights."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

import torch

from voltrl.checkpoint.format import Checkpoint, PathLike, as_checkpoint, read_content
from voltrl.checkpoint.networks import building_for
from voltrl.core.algorithm import Algorithm
from voltrl.core.policy import Policy
from voltrl.core.spec import Spec
from voltrl.errors import UserError, require
from voltrl.system.arguments import checked, parameters_of
from voltrl.system.console import say
from voltrl.system.imports import load_class
from voltrl.system.memory import weights_within_memory
from voltrl.system.variables import require_revealed


def load_policy(path: PathLike, **settings: Any) -> Policy:
    policy = policy_of(read_weights(path, **settings))
    policy.spec.warn_of_wrappers()
    return policy


def read_weights(path: PathLike, spec: Callable[[], Spec] | None = None, /, **settings: Any) -> Checkpoint:
    """A checkpoint of ours, or one of a reference implementation as if it were. `settings` replace its model's.

    `spec()` is asked only for a file that does not hold its spaces.
    """
    return _as_weights(read_content(path), path, spec, settings)


def _as_weights(content: Any, path: PathLike, spec: Callable[[], Spec] | None, settings: dict[str, Any]) -> Checkpoint:
    if (importer := importer_for(content)) is None:
        header = as_checkpoint(content, path)["voltrl"]
        Spec.from_dict(header["spec"], path)  # a damaged one is refused here, where the file's name is known
        if settings:
            kind = _algorithm_class(header["algorithm"])
            settings = _checked(settings, [kind], kind.arguments_from(header["arguments"]))
        return {**content, "voltrl": {**header, "arguments": header["arguments"] | settings}}
    settings = _checked(settings, [importer.ALGORITHM, importer.convert])
    algorithm = importer.convert(content, path, spec and spec(), **settings)
    checkpoint: Checkpoint = {"state_dict": algorithm.state_dict()}
    algorithm.on_save_checkpoint(checkpoint)
    return checkpoint


def load_model(path: PathLike) -> Algorithm:
    checkpoint = read_weights(path)
    require("state_dict" in checkpoint, f"{path} holds only a policy. voltrl.load_policy opens it.")
    model = _new_model(checkpoint["voltrl"])
    model.load_state_dict(checkpoint["state_dict"])
    return model.eval()


def policy_of(checkpoint: Checkpoint) -> Policy:
    header = checkpoint["voltrl"]
    policy = _new_model(header).policy()
    try:
        policy.load_state_dict(header["policy"])
    except RuntimeError as error:
        raise UserError(
            f"The weights do not fit a model with these settings. {str(error).splitlines()[1].strip()}"
        ) from None
    return policy.eval().requires_grad_(False)


def load_weights(model: Algorithm, path: PathLike) -> None:
    """Give `model` the weights, targets and normalisers of a checkpoint, and nothing else of its run."""
    content, model.is_pretrained = read_content(path), True
    if initialize := getattr(importer_for(content), "initialize", None):
        return initialize(model, content, path)
    checkpoint = _as_weights(content, path, lambda: model.spec, {})
    require("state_dict" in checkpoint, f"{path} holds only a policy. init_from needs one of a run's checkpoints.")
    spec = model.spec_from(checkpoint["voltrl"])
    require(
        spec == model.spec or str(spec) != str(model.spec),
        f"{path} is for other action bounds or types than this task's.\n"
        "If it was trained without an environment, train it with this env.id, or with data.action_bounds=[LOW,HIGH].",
    )
    require(spec == model.spec, f"{path} is for other spaces or action bounds: {spec}. This task has {model.spec}.")
    model.take_spaces_from(checkpoint["voltrl"])
    saved, wanted = checkpoint["state_dict"], model.state_dict()
    origin = f"It was saved by {checkpoint['voltrl']['algorithm']} with {checkpoint['voltrl']['arguments']}."
    for name, tensor in wanted.items():
        require(name in saved, f"{path} has no weights for {name}, which {type(model).__name__} needs.\n{origin}")
        require(
            saved[name].shape == tensor.shape,
            f"{name} has shape {list(saved[name].shape)} in {path}, but {list(tensor.shape)} here.\n{origin}",
        )
    model.load_state_dict({name: saved[name] for name in wanted})
    model.set_env_statistics(spec.statistics)
    say(f"Starting from the weights of {path}.")
    if (trained := checkpoint["voltrl"]["algorithm"]) != f"{type(model).__module__}.{type(model).__qualname__}":
        say(f"They were trained by {trained}, and {type(model).__name__} goes on with them.")
    trained_with = checkpoint["voltrl"]["arguments"] if "global_step" in checkpoint else {}
    for key, value in trained_with.items():
        if model.hparams.get(key, value) != value:
            say(f"They were trained with model.{key}={value}, which is now {model.hparams[key]}.")


def importer_for(content: Any) -> Any:
    """Return the module that reads this content of a reference implementation's checkpoint, or None.

    That is an algorithm's `released.py`. It has `ALGORITHM`, `recognizes(content)`, `arguments(content, path)` and
    `convert(content, path, spec)`. For a file with only a part of a model it also has `initialize(model, content,
    path)`, and for one that names its task, `environment(content)`.
    """
    if isinstance(content, dict) and "voltrl" in content:
        return None
    packages = pkgutil.iter_modules(importlib.import_module("voltrl.algorithms").__path__, "voltrl.algorithms.")
    names = [f"{package.name}.released" for package in packages if package.ispkg]
    modules = [importlib.import_module(name) for name in names if find_spec(name)]
    return next((module for module in modules if module.recognizes(content)), None)


def _new_model(header: dict[str, Any]) -> Algorithm:
    kind = _algorithm_class(header["algorithm"])
    arguments = kind.arguments_from(header["arguments"])
    require_revealed(arguments)
    # The initial weights are thrown away, so they cost the caller no draws.
    with torch.random.fork_rng(devices=[]), weights_within_memory(arguments), building_for(header):
        try:
            return kind(kind.spec_from(header), **arguments)
        except (TypeError, ValueError):
            _checked(arguments, [kind])  # names the argument, if one is the cause
            raise


def _checked(settings: dict[str, Any], takers: list[Any], saved: Iterable[str] = ()) -> dict[str, Any]:
    """The settings as the types that `takers` annotate. Refuses a name that they and the saved arguments lack."""
    known = {name: kind for taker in takers for name, kind in parameters_of(taker)[0].items()}
    known = {name: kind for name, kind in known.items() if name not in ("content", "path", "spec")}  # ours to pass
    return checked(settings, dict.fromkeys(saved, Any) | known, "This checkpoint's model")


def _algorithm_class(name: str) -> type[Algorithm]:
    return load_class(name, Algorithm, "The checkpoint names it as its model, and it is not a voltrl algorithm.")
