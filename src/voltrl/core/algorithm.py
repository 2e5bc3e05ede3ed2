"""Every LightningModule builds on `Algorithm`. A subclass only learns: it states its networks, losses and policy."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from types import MappingProxyType
from typing import Any, ClassVar, Self

import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.states import TrainerFn
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from voltrl.checkpoint.format import Checkpoint, read_checkpoint
from voltrl.checkpoint.migrations import FORMAT_VERSION, upgrade
from voltrl.checkpoint.networks import building_for
from voltrl.core.policy import Policy
from voltrl.core.reading import describe, reads_alike, settled
from voltrl.core.spec import Spec
from voltrl.errors import require
from voltrl.system.arguments import check_arguments, checked, parameters_of
from voltrl.system.console import say
from voltrl.training.accumulating import AccumulatingStepper
from voltrl.training.compiling import Compilation
from voltrl.training.loop import UpdateLoop, data_of
from voltrl.training.metrics import Means
from voltrl.training.optimizers import Optimization, with_frozen_weights, with_settings
from voltrl.training.stepping import Stepper
from voltrl.training.trainer_settings import TrainerSettings
from voltrl.training.validation import Validation


class Algorithm(pl.LightningModule):
    """A subclass writes `optimizations`, `policy` and `training_step(batch)`, which calls `optimize` for each loss.

    The constructor takes the spec first. Its other arguments must be primitives, because the checkpoint keeps them to
    build the model again. `global_step` is the number of the current update, counted from 1.
    """

    compile_pays_from: ClassVar[int] = 10_000
    """`compile=auto` compiles a run of at least this many updates."""
    validation_monitor: ClassVar[str] = "action_error"
    """With no environment, the least `val/NAME` chooses `best.ckpt`. A world model names one of its losses."""
    refused_settings: ClassVar[tuple[str, ...]] = ()
    """These keys are arguments of a base class or of the DataModule that it cannot follow. `--help` leaves them out."""
    sees_reward = True
    """Whether it learns from the task's reward. If not, that reward must not choose `best.ckpt` either."""
    optimizer_settings: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    """These change what `optimizations` returns, as the config's `optimizers` does: `{"actor": {"lr": 1e-4}}`."""
    is_pretrained = False
    """Whether `load_weights` has given it weights. A run then evaluates those before its first update."""
    compilation: Compilation | None = None
    stepper: Stepper

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        check_arguments(self, "model.")
        self.save_hyperparameters(ignore="spec", logger=False)
        self.automatic_optimization = False
        self.spec = spec and replace(spec, statistics=dict(spec.statistics))  # other models may be given the same spec
        self.metrics = Means()
        self.total_updates: int | None = None

    def optimizations(self) -> dict[str, Optimization]:
        """Return the optimisers, under the names that `optimize` takes."""
        raise NotImplementedError

    def policy(self) -> Policy:
        """Return a policy that shares this module's live weights and normalisers."""
        raise NotImplementedError

    def optimize(self, name: str, loss: Tensor) -> None:
        """Take one step of the named optimiser on `loss`, averaged over ranks. No other weights get gradients."""
        self.stepper.optimize(name, loss)

    def record(self, **values: Tensor | float) -> None:
        """Log each value's mean as `train/NAME`. This is far cheaper than `self.log`, and survives a resume."""
        self.metrics.add(values)

    def critic_value(self, step: TensorDict) -> Tensor:
        """Return the critic's estimate `[B]` of the discounted return from these steps on. `ValueStatistics` asks this.

        A step has the `observation`, the `action` that the policy took, any `task` and `chunk`, and the policy's state
        before and after it, as `state` and `("next", "state")`.
        """
        raise NotImplementedError

    def critic_rewards(self, episode: TensorDict) -> Tensor | None:
        """Return an episode's `reward` `[T]` in the critic's units, or None if the critic predicts something else.

        Without `sees_reward`, the episode also has each `observation` and `action`.
        """
        return episode["reward"]

    def critic_discount(self, task: int) -> float:
        """Return γ. By default it is the attribute `discount`."""
        return self.discount  # type: ignore[return-value]

    def measure_dataset(self, dataset: Any) -> None:
        """Receive the `OfflineDataModule` before training, to fit a normaliser to it. By default, nothing happens.

        Weights from `init_from` are already loaded. Those of a resumed run are loaded afterwards.
        """

    def set_env_statistics(self, statistics: dict[str, Any]) -> None:
        """Keep what the environment's wrappers have learned, for the policy and the checkpoint."""
        if statistics or self.spec.statistics:
            for spec in (self.spec, self.policy().spec):
                spec.set_statistics(statistics)

    def enable_compile(self, backend: str = "inductor") -> None:
        """Compile the update and the policy. With `auto`, do so if that pays. Weights and checkpoints stay the same."""
        self.compilation = Compilation(self, backend)
        self.policy = self.compilation.policy  # type: ignore[method-assign]

    @property
    def is_compiled(self) -> bool:
        return self.compilation is not None and self.compilation.is_on

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **settings: Any,
    ) -> Self:
        """Build the model with the checkpoint's spec, arguments and weights. `settings` replace its arguments.

        Whatever `weights_only` says, only tensors and primitives are read.
        """
        require(hparams_file is None, "The checkpoint holds the model's arguments. Change one by name, as in lr=1e-4.")
        checkpoint = read_checkpoint(checkpoint_path)
        header, known = checkpoint["voltrl"], parameters_of(cls)[0]
        require("state_dict" in checkpoint, f"{checkpoint_path} holds only a policy. voltrl.load_policy opens it.")
        arguments = cls.arguments_from(header["arguments"])
        require(
            arguments.keys() <= known.keys() or header["algorithm"].endswith(f".{cls.__qualname__}"),
            f"{checkpoint_path} holds a {header['algorithm']}, not a {cls.__name__}. voltrl.load_model opens any.",
        )
        spec = settings.pop("spec", None) or cls.spec_from(header, checkpoint_path)
        with building_for(header):
            model = cls(spec, **arguments | checked(settings, known, cls.__name__))
        model.optimizer_settings = {} if settings else header["optimizers"]  # they could override a new lr
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading if strict is None else strict)
        return model.to(map_location if isinstance(map_location, str | torch.device) else "cpu")

    @classmethod
    def arguments_from(cls, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Return the saved arguments that the constructor takes. Those that only a base class takes are left out."""
        known = parameters_of(cls)[0]
        hidden = {name for base in cls.__mro__ if issubclass(base, Algorithm) for name in parameters_of(base)[0]}
        return {name: value for name, value in saved.items() if name in known or name not in hidden}

    @classmethod
    def spec_from(cls, header: Mapping[str, Any], file: object = "The checkpoint") -> Spec:
        """Return a checkpoint's spec, whose parts are read as they were in its training."""
        return Spec.from_dict(header["spec"], file)

    def take_spaces_from(self, header: Mapping[str, Any]) -> None:
        """Build the networks again, if the checkpoint with this header read its observations in another way."""
        stored = self.spec_from(header)
        if reads_alike(stored, self.spec):
            return
        spec = replace(self.spec, observation=stored.observation, action=stored.action)
        spec = replace(spec, privileged_keys=stored.privileged_keys)
        with building_for(header):
            rebuilt = type(self)(spec, **self.arguments_from(self.hparams))
        kept = vars(pl.LightningModule()).keys() - vars(torch.nn.Module()).keys() | {"metrics", "total_updates"}
        vars(self).update({name: value for name, value in vars(rebuilt).items() if name not in kept})
        say("The observations are read as they were when the checkpoint was trained.")

    def graph_inputs(self, batch: Any) -> Any:
        """Return the batch as a compiled `training_step` gets it."""
        return batch

    def describe_observation(self) -> dict[str, str]:
        """Return a line for each part of the observation, by its path. A run prints them when it starts."""
        return {name: describe(space) for name, space in self.spec.parts.items()}

    def __setattr__(self, name: str, value: Any) -> None:
        """Lightning notes its current hook 18 times in each update. A Module's own checks would add a tenth to one."""
        if name == "_current_fx_name":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as that of weight averaging, leaves out what belongs to the running Trainer."""
        running = (
            "stepper",
            "trainer_settings",
            "training_step",
            "validation_step",
            "on_before_optimizer_step",
            "compilation",
            "policy",
        )
        return {name: value for name, value in super().__getstate__().items() if name not in running}

    def configure_callbacks(self) -> list[pl.Callback]:
        """Lightning calls this before it checks the Trainer's settings, so this is where they are adapted."""
        trainer: Any = self.trainer  # it still has the `UpdateLoop` of any earlier call
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, UpdateLoop | Validation)]
        self.trainer_settings = settings = TrainerSettings(self.trainer, data_of(self.trainer))
        callbacks: list[pl.Callback] = [UpdateLoop(self.metrics, settings), Validation(settings)]
        if settings.is_only_evaluating:
            callbacks += resolve_name("voltrl.callbacks:Evaluation").unless_in(self.trainer, settings)
        return callbacks

    def configure_optimizers(self) -> list[Optimizer]:
        require(
            hasattr(self, "trainer_settings"),
            f"{type(self).__name__}.configure_callbacks must add its callbacks to super().configure_callbacks().",
        )
        settings, batches = dict(self.optimizer_settings), data_of(self.trainer).batches_per_update
        clipping = self.trainer_settings.clipping
        require(
            not clipping.keys() & settings.get("all", {}).keys(),
            "trainer.gradient_clip_val and optimizers.all both set the clipping. Give only one of them.",
        )
        optimizations = with_settings(with_settings(self.optimizations(), {"all": clipping}), settings)
        for name, optimization in optimizations.items() if settings or clipping else ():
            say(f"{'Optimiser':<12}{name}: {optimization}")
        kind = Stepper if batches == 1 else partial(AccumulatingStepper, batches=batches)
        self.stepper = kind(self, optimizations)
        optimizers = [optimization.optimizer for optimization in optimizations.values()]
        for optimizer in optimizers:
            optimizer.register_load_state_dict_pre_hook(with_frozen_weights)
        return optimizers

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.stepper.clip(optimizer)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        graphs = {} if self.compilation is None else {"compilation": self.compilation.state_dict()}  # checks them
        checkpoint["voltrl"] = {
            **graphs,
            "format": FORMAT_VERSION,
            "algorithm": f"{type(self).__module__}.{type(self).__qualname__}",
            "arguments": dict(self.hparams),
            "optimizers": dict(self.optimizer_settings),
            "spec": settled(self.spec).to_dict(),
            "policy": self.policy().state_dict(),  # shares its storage with `state_dict`, so it takes no space
        }

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        upgrade(checkpoint)  # Lightning may have read the file itself, and calls this hook before all the others
        if self._trainer is not None and "voltrl" in checkpoint:
            stored = self.spec_from(checkpoint["voltrl"])
            require(
                stored.has_mask or not self.spec.has_mask,
                "The checkpoint was trained without action masks, and this task has them.\n"
                "Give the DataModule voltrl.core.EnvConfig(ID, action_masks=False).",
            )
            if stored == self.spec:
                self.take_spaces_from(checkpoint["voltrl"])
        if statistics := checkpoint.get("voltrl", {}).get("spec", {}).get("statistics"):
            self.set_env_statistics(statistics)
        if self._trainer is None:
            return
        if self.trainer.state.fn != TrainerFn.FITTING:  # an evaluation takes the weights, and nothing else of the run
            for key in (type(data_of(self.trainer)).__qualname__, "run", "callbacks", "loops"):
                checkpoint.pop(key, None)
            return
        # The optimisers are about to get their saved settings back, which would drop a new learning rate in silence.
        header = checkpoint["voltrl"]
        saved = header["arguments"] | {"optimizer_settings": header["optimizers"]}
        ours = {**self.hparams, "optimizer_settings": dict(self.optimizer_settings)}
        changed = [f"{key}={saved[key]}" for key, value in ours.items() if saved.get(key, value) != value]
        require(not changed, f"The checkpoint's model has {', '.join(changed)}. Build this one the same way.")
        if self.compilation is not None and "compilation" in header:
            self.compilation.load_state_dict(header["compilation"])
