"""`Compilation` decides whether a run is compiled, and holds the graphs of its update and of its policy."""

import gc
from contextlib import ExitStack
from functools import partial, update_wrapper
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from voltrl.errors import require
from voltrl.graphs.backends import has_compiler, require_backend
from voltrl.graphs.function import CompileState
from voltrl.system.console import say
from voltrl.system.temporary import setting
from voltrl.training.compiled_update import CompiledUpdate
from voltrl.training.grouping import can_group, run_group
from voltrl.training.observers import acting_at_each_update
from voltrl.training.stepping import hooks_within_an_update

_NO_COMPILER = "needs a C++ compiler, such as g++"


class Compilation:
    """`backend` is one of torch's, or `auto`, which is Inductor if the run is long enough to gain from it.

    `auto` compiles only the policy that explores. Evaluation then gives the same returns as `voltrl eval` does later.
    """

    def __init__(self, model: Any, backend: str) -> None:
        self._model, self._is_auto = model, backend == "auto"
        backend = "inductor" if self._is_auto else backend
        require_backend(backend)
        require(
            self._is_auto or backend != "inductor" or has_compiler(),
            f"compile=true {_NO_COMPILER}. Install one, or set compile=false.",
        )
        self.update, self._backend, self._acting = CompiledUpdate(model, backend), backend, CompileState()
        self._make_policy, self._shared_policy = getattr(model.compilation, "_make_policy", model.policy), None
        self.is_on, self._pays, self._note = not self._is_auto, not self._is_auto, ""

    def policy(self) -> Any:
        """This takes the place of the model's method. Evaluations that are compiled share one policy and its graphs."""
        policy = self._make_policy() if self._shared_policy is None else self._shared_policy
        if self.is_on and policy is not self._shared_policy:
            policy.use_graphs(self._backend, self._acting, only_to_explore=self._is_auto)
            self._shared_policy = None if self._is_auto else policy
        return policy

    def decide(self) -> None:
        """Call this when the Trainer and the length of the run are known."""
        if self._is_auto:
            self._pays = _pays(self._model)
        self._settle()

    def start(self, undo: ExitStack) -> None:
        """Put the compiled update in the place of `training_step`, until `undo` closes."""
        if self._note:
            say(self._note)
        if self.is_on:
            step, trainer = self._model.training_step, self._model.trainer
            run, data = partial(self.update.run, step), trainer.datamodule
            if can_group(trainer):
                run = partial(run_group, self._model, run)
            undo.enter_context(setting(self._model, training_step=update_wrapper(run, step)))
            if _collects_with_known_code(data):
                undo.enter_context(setting(data, next_batch=partial(self._acting.undisturbed, data.next_batch)))

    @property
    def seconds(self) -> float:
        """The time that recording and compiling have taken so far."""
        return self.update.history.seconds + self._acting.seconds

    def renew(self, *, verify: bool = True) -> None:
        """Drop all graphs, so that later calls record them again. First check that they were right until now."""
        for function in (self.update, *self._acting.functions):
            if verify:
                function.verify()
            function.release()

    def report(self) -> None:
        """`compile=eager` is a rehearsal, so it also tells of a success."""
        for history in (self.update.history, self._acting) if self._backend == "eager" else ():
            if (count := len(history.digests)) and history.refused is None:
                say(f"{history.name} can be compiled, as {count} graph{'s' if count > 1 else ''}.")

    def release(self) -> None:
        """`destroy_process_group` hangs while a CUDA graph that captured NCCL is alive (pytorch/pytorch#115388).

        Lightning also calls it when the process exits. A model that is used again records its graphs again.
        """
        self.renew(verify=False)
        self.update.history.runners.clear()
        self._acting.runners.clear()
        torch.compiler.reset()
        gc.collect()

    def state_dict(self) -> dict[str, Any]:
        self.renew()
        graphs = {"update": self.update.history.state_dict(), "policy": self._acting.state_dict()}
        return {**graphs, "backend": self._backend} | ({"pays": self._pays} if self._is_auto else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A run keeps the decision that it began with, whatever its budget is now."""
        if state["backend"] == self._backend:
            self.update.history.load_state_dict(state["update"])
            self._acting.load_state_dict(state["policy"])
        would_pay = self._pays
        if self._is_auto:
            self._pays = state.get("pays", would_pay)
        self._settle()
        if would_pay and not self._pays:
            self._note = "This run began too short to be compiled, and stays eager. Add compile=true to change that."

    def _settle(self) -> None:
        obstacle = self._pays and _obstacle(self._model, is_auto=self._is_auto)
        self._note = f"This run is eager, because {obstacle}." if obstacle else ""
        self.is_on, self._shared_policy = self._pays and not obstacle, None


def _collects_with_known_code(data: Any) -> bool:
    is_known = resolve_name("voltrl.evaluation.baselines:is_known_simulator")
    return data.collects and type(data).__module__.startswith("voltrl.") and is_known(data.env)


def _pays(model: Any) -> bool:
    """On a CPU, convolutions take nearly all of an update, and a compiler leaves them as they are."""
    has_convolutions = any(isinstance(each, nn.Conv2d | nn.ConvTranspose2d) for each in model.modules())
    if has_convolutions and model.trainer.strategy.root_device.type == "cpu":
        return False
    return model.total_updates is None or model.total_updates >= model.compile_pays_from


def _obstacle(model: Any, *, is_auto: bool) -> str | None:
    trainer, hooks = model.trainer, hooks_within_an_update(model)
    if getattr(model.on_before_optimizer_step, "__qualname__", "") != "Algorithm.on_before_optimizer_step":
        hooks.append(f"{type(model).__name__}.on_before_optimizer_step")
    if hooks:
        return f"{hooks[0]} has to run in the middle of each update"
    if hooks := acting_at_each_update(trainer):
        declare = "If it changes nothing about learning, set only_observes = True in its class"
        return f"{hooks[0]} may change the step at each update. {declare}"
    if is_auto and trainer.strategy.root_device.type == "cuda":
        return "compiling has not been tested on a real GPU. Add compile=true to try it"
    if trainer.precision not in ("32-true", "bf16-mixed"):
        return f"only float32 and bf16-mixed are compiled, and trainer.precision is {trainer.precision}"
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        return f"only CPUs and CUDA are compiled for, and the device is {trainer.strategy.root_device.type}"
    if trainer._detect_anomaly:
        return "trainer.detect_anomaly has to see each operation"
    return f"compiling {_NO_COMPILER}" if is_auto and not has_compiler() else None
