"""An argument's annotation states its range, for the command line and for Python alike."""

import math
import pkgutil
import re
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Literal, get_args

import pytest

from voltrl import algorithms
from voltrl.algorithms.dreamer import DreamerDataModule
from voltrl.algorithms.sac import SAC
from voltrl.callbacks import Evaluation, Video
from voltrl.core import Box, EnvConfig, Spec
from voltrl.data import ReplayDataModule, RolloutDataModule
from voltrl.errors import UserError
from voltrl.limits import Above, AtLeast, Fraction, Limit, NonNegative, Positive, Width
from voltrl.system.arguments import check_arguments, convert, parameters_of

from support import ROOT

SPEC = Spec(Box((3,)), Box.unit(1))


@pytest.mark.parametrize(
    ("kind", "allowed", "refused", "message"),
    [
        (Fraction, [0, 1], [-0.1, 1.1, math.nan], "must be between 0 and 1, not"),
        (Positive, [1e-30], [0, math.nan], "must be greater than 0, not"),
        (NonNegative | None, [0, None], [-1e-30, math.nan], "must not be negative, and is"),
        (Annotated[int, AtLeast(2)], [2], [1], "must be at least 2, not"),
        (Annotated[Fraction, Above(0)], [1], [0, 2], "must be .* not"),
        (Width | None, [1, 65_536, None], [0], "must be greater than 0, not"),
    ],
)
def test_the_ends_of_a_range(kind, allowed, refused, message):
    assert [convert("a.b", value, kind) for value in allowed] == allowed
    for value in refused:
        with pytest.raises(UserError, match=f"^a.b {message} {value}"):
            convert("a.b", value, kind)


def test_a_limit_applies_to_the_converted_value():
    with pytest.raises(UserError, match=r"^a.b=1000000 is above the limit of 65,536\. Lower it\.$"):
        convert("a.b", 1e6, Width)


def test_a_dataclass_checks_its_choices():
    @dataclass
    class Settings:
        mode: Literal["max", "min"] | None

        def __post_init__(self):
            check_arguments(self, "own.")

    assert [Settings(mode).mode for mode in ("min", None)] == ["min", None]
    with pytest.raises(UserError, match=r"^own.mode is max or min, not mean\.$"):
        Settings("mean")


class OwnSAC(SAC):
    """It renames one of its base's arguments, repeats one with no range, and gives one another meaning."""

    def __init__(self, spec, mix: Fraction = 0.5, gamma: float = 0.9, lr: float = 0.1, layers: int = 0, **settings):
        super().__init__(spec, discount=gamma, lr=lr, layers=layers + 1, **settings)


class OwnReplay(ReplayDataModule):
    def __init__(self, env, mix: Fraction = 0.5, copies: int = 1):
        super().__init__(env, num_envs=copies)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SAC(SPEC, width=10**9), "model.width=1000000000 is above the limit"),
        (lambda: OwnSAC(SPEC, 2), "model.mix must be between 0 and 1, not 2"),
        (lambda: OwnSAC(SPEC, gamma=2), "model.discount must be between 0 and 1, not 2"),
        (lambda: OwnSAC(SPEC, lr=0), "model.lr must be greater than 0"),
        (lambda: OwnSAC(SPEC, encoder_lr=-1), "model.encoder_lr must be greater than 0"),
        (lambda: OwnReplay("Pendulum-v1", mix=2), "data.mix must be between"),
        (lambda: OwnReplay("Pendulum-v1", copies=10**6), "data.num_envs=1000000 is above the limit"),
        (lambda: ReplayDataModule("Pendulum-v1", batch_size=0), "data.batch_size must be greater than 0"),
        (
            lambda: ReplayDataModule("Pendulum-v1", storage="ram"),
            "data.storage is memory or host or disk or device, not ram",
        ),
        (lambda: RolloutDataModule("Pendulum-v1", batch_size=0), "data.batch_size must be greater than 0"),
        (lambda: DreamerDataModule("Pendulum-v1", length=0), "data.length must be at least 2"),
        (lambda: EnvConfig("Pendulum-v1", frame_stack=257), "env.frame_stack=257 is above the limit"),
        (lambda: Evaluation(episodes=0), "callbacks.evaluation.episodes must be greater than 0"),
    ],
)
def test_a_constructor_refuses_in_python_too(build, message):
    with pytest.raises(UserError, match=f"^{message}"):
        build()


def test_a_subclass_s_arguments_reach_the_hyperparameters_as_they_were_given():
    hparams = OwnSAC(SPEC, mix=1, width=8).hparams
    assert [hparams[name] for name in ("mix", "gamma", "layers", "width", "target_every")] == [1, 0.9, 0, 8, 1]


def limits_in(annotation):
    if isinstance(annotation, Limit):
        return [annotation.high]
    return [limit for part in get_args(annotation) for limit in limits_in(part)]


def test_the_docs_state_every_limit():
    rows = re.findall(r"^\| (.+) \| ([\d,]+) \|$", (ROOT / "docs/limits.md").read_text(encoding="utf-8"), re.M)
    stated = {
        (key.rpartition(".")[2], int(limit.replace(",", "")))
        for keys, limit in rows
        for key in re.findall("`(.+?)`", keys)
    }
    packages = [import_module(f"voltrl.algorithms.{each.name}") for each in pkgutil.iter_modules(algorithms.__path__)]
    classes = [getattr(package, name) for package in packages for name in package.__all__]
    annotated = {
        (name, limit)
        for kind in (*classes, RolloutDataModule, EnvConfig, Evaluation, Video)
        for name, annotation in parameters_of(kind)[0].items()
        for limit in limits_in(annotation)
    }
    assert stated == annotated | {("steps", 10**10), ("devices", 256)}  # the commands check these two
