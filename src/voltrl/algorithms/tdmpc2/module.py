"""TD-MPC2 (Hansen, Su and Wang, 2024): learn a latent model with reward, Q and a policy prior, and plan in it."""

from functools import partial
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor

from voltrl.algorithms.tdmpc2.networks import PriorSample, Sizes, TaskInputs, WorldModel, join, sizes_of
from voltrl.algorithms.tdmpc2.planner import Planner, TDMPC2Policy
from voltrl.core import Optimization, Spec, distributed
from voltrl.encoders import EncoderAlgorithm
from voltrl.errors import require
from voltrl.functional import outer_percentiles, two_hot_loss, two_hot_value, warmup_cosine
from voltrl.limits import (
    AtLeast,
    Fraction,
    Horizon,
    Layers,
    Limit,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Width,
)
from voltrl.nn import Target


def discount_for(episode_length: int | None, highest: float = 0.995) -> float:
    """γ = 1 − 5/T for episodes of T actions, within [0.95, highest]. Without a time limit, T is taken as 500."""
    return min(max(1 - 5 / (episode_length or 500), 0.95), highest)


class TDMPC2(EncoderAlgorithm):
    """Batches are windows `[B, H]`. If the spec has tasks, it learns them all, with an embedding for each.

    It also takes the arguments of `EncoderAlgorithm`. With `encoder=auto`, an observation that is one image of at least
    39×39 goes through the paper's convolutions, and the images of any other go through `conv`.

    Args:
        size: A preset: 1, 5, 19, 48 or 317 million parameters. The next six arguments replace its values.
        encoder_width, encoder_layers: The width and the number of the state encoder's layers.
        width: The width of the other networks' hidden layers.
        latent_size: The size of the latent state z.
        num_q: The number of Q networks in the ensemble. Each target and plan draws two of them.
        task_size: The size of a task's embedding, in a task set.
        dropout: The dropout rate in the Q networks.
        episodic: Learns when episodes terminate, and plans with that. By default, on for a task that can terminate.
        horizon: H, the number of steps in a training window and in a plan.
        discount: γ. By default it follows from each task's time limit, and is at most 0.99 if the task can terminate.
        rho: The weight of step t of a window is ρ^t. By default 0.5, and 0.7 if episodic.
        consistency_weight: The weight of the loss that predicts the next latent state.
        reward_weight, value_weight, termination_weight: The weights of the losses that predict the reward, Q and the
            episode's end.
        entropy_weight: The weight of the prior's entropy bonus.
        cloning_weight: The weight of the squared distance from the prior's action to the one that the planner took.
            The paper has no such term.
        lr: Adam's learning rate.
        lr_decay: Lowers the rate along a half cosine, to 0 at the run's end.
        encoder_lr_scale: The encoder's learning rate is `lr` times this.
        max_grad_norm: The gradient's norm is clipped to this.
        target_rate: τ, for the target Q networks and for the running scale.
        mpc: Plans each action. Otherwise the prior acts.
        iterations: The number of planning iterations. Actions with 20 or more values get two more.
        samples: The number of action sequences that a planning iteration tries.
        prior_samples: How many of those sequences come from the prior.
        elites: How many of the best sequences an iteration keeps.
        temperature: Multiplies the elites' returns before their softmax.
        min_std, max_std: The bounds of the deviation with which the planner samples actions.
        random_shift: Each image moves by up to so many pixels. None is the paper's 3, or with `conv` 1/21 of its side.
        normalize_observations: Standardises vectors by the running moments of the batches, and clips them at ±10.
    """

    validation_monitor = "reward_loss"  # the other losses have targets that move
    scale: Tensor

    def __init__(
        self,
        spec: Spec,
        *,
        size: int = 5,
        encoder_width: Width | None = None,
        encoder_layers: Layers | None = None,
        width: Width | None = None,
        latent_size: Width | None = None,
        num_q: Annotated[int, AtLeast(2), Limit(1000)] | None = None,
        task_size: Width | None = None,
        dropout: Fraction = 0.01,
        episodic: bool | None = None,
        horizon: Horizon = 3,
        discount: Fraction | None = None,
        rho: Fraction | None = None,
        consistency_weight: float = 20.0,
        reward_weight: float = 0.1,
        value_weight: float = 0.1,
        termination_weight: float = 1.0,
        entropy_weight: float = 1e-4,
        cloning_weight: NonNegative = 0.0,
        lr: Positive = 3e-4,
        lr_decay: bool = False,
        encoder_lr_scale: float = 0.3,
        max_grad_norm: Positive = 20.0,
        target_rate: Fraction = 0.01,
        mpc: bool = True,
        iterations: Annotated[PositiveInt, Limit(1000)] = 6,
        samples: Annotated[PositiveInt, Limit(10**6)] = 512,
        prior_samples: NonNegativeInt = 24,
        elites: PositiveInt = 64,
        temperature: float = 0.5,
        min_std: NonNegative = 0.05,
        max_std: float = 2.0,
        random_shift: NonNegativeInt | None = None,
        normalize_observations: bool = False,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        spec.require_continuous_actions("TD-MPC2")
        require(
            samples >= max(prior_samples, elites),
            "model.samples must be at least as large as model.elites and as model.prior_samples.",
        )
        require(min_std <= max_std, "model.min_std must lie between 0 and model.max_std.")
        episodic = spec.terminates if episodic is None else episodic
        self.horizon, self.rho = horizon, (0.7 if episodic else 0.5) if rho is None else rho
        self.lr, self.encoder_lr_scale, self.max_grad_norm = lr, encoder_lr_scale, max_grad_norm
        self.schedule = partial(warmup_cosine, warmup_fraction=0) if lr_decay else None
        self.weights = {"consistency": consistency_weight, "reward": reward_weight, "value": value_weight}
        self.weights["termination"] = termination_weight
        self.entropy_weight, self.cloning_weight = entropy_weight, cloning_weight
        widths = {"encoder_width": encoder_width, "width": width, "latent_size": latent_size, "task_size": task_size}
        sizes = sizes_of(size, len(spec.tasks), encoder_layers=encoder_layers, num_q=num_q, **widths)
        lengths = [task.spec.episode_length for task in spec.tasks] or [spec.episode_length]
        discounts = [discount_for(n, 0.99 if episodic else 0.995) if discount is None else discount for n in lengths]
        options = {"dropout": dropout, "episodic": episodic, "shift": random_shift}
        self.model = self.build_model(sizes, discounts, standardize=normalize_observations, **options)
        self.own_encoder = "the paper's convolutions" if self.model.features is None else "conv"
        self.target_q = Target(self.model.q, target_rate)
        self.register_buffer("scale", torch.tensor(1.0))
        iterations += 2 * (spec.action.size >= 20)
        planning = horizon, iterations, samples, elites, prior_samples, temperature, min_std, max_std
        self.planner = self.build_planner(*planning) if mpc else None

    def build_model(self, sizes: Sizes, discounts: list[float], **options: Any) -> WorldModel:
        """`WorldModel` builds each of its networks in a method too."""
        return WorldModel(self.spec, sizes, discounts, encoding=self.encoding, **options)

    def build_planner(self, *settings: Any) -> Planner:
        return Planner(*settings)

    def on_train_batch_start(self, batch: TensorDict, batch_idx: int) -> None:
        if self.spec.terminates and self.model.termination is None:
            require(not batch["next", "terminated"].any(), "This task terminates, so it needs model.episodic=true.")

    def training_step(self, batch: TensorDict) -> None:
        self.model.measure(batch["observation"])
        losses, latents = self.model_losses(batch)
        self.optimize("model", torch.stack([self.weights[name] * loss for name, loss in losses.items()]).sum())
        self.model.limit_embeddings()
        self.optimize("prior", self.prior_loss(batch, latents.detach()))
        self.target_q.track(self.model.q)
        self.record(**{f"{name}_loss": loss for name, loss in losses.items()}, scale=self.scale)

    def model_losses(self, batch: TensorDict) -> tuple[dict[str, Tensor], Tensor]:
        """The terms of the paper's equation 3, and the latents z_0 … z_H `[B, H + 1, L]` that the model rolled out."""
        model, task, outcome, actions = self.model, self.task_of(batch), batch["next"], batch["action"]
        with torch.no_grad():
            encoded = model.encode(outcome["observation"], task)
            targets = self.td_targets(encoded, outcome["reward"], outcome["terminated"], task)
        rollout = [model.encode(batch["observation"][:, :1], task)]
        for action in actions.split(1, 1):
            rollout.append(model.dynamics(join(rollout[-1], task, action)))
        latents = torch.cat(rollout, 1)
        inputs, predicted = join(latents[:, :-1], task, actions), latents[:, 1:]
        real = batch["mask"][..., None]  # false where a window runs past its episode's end
        losses = {
            "consistency": self.mean_over_time(real * (predicted - encoded).square()),
            "reward": self.mean_over_time(real * two_hot_loss(model.reward(inputs), outcome["reward"])),
            "value": self.mean_over_time(real * two_hot_loss(model.q(inputs), targets)),
        }
        if model.termination is not None:
            logits = model.termination(join(predicted, task)).float()
            losses["termination"] = F.binary_cross_entropy_with_logits(
                logits, outcome["terminated"].float(), real.float()
            )
        return losses, latents

    def td_targets(self, next_latent: Tensor, reward: Tensor, terminated: Tensor, task: TaskInputs) -> Tensor:
        """y = r + γ(1 − terminated)·min of two random target Qs at (z′, a′ ∼ π), with a flag for each step."""
        inputs = join(next_latent, task, self.model.sample_prior(next_latent, task).action)
        next_value = two_hot_value(self.target_q(inputs, self.model.q.pair())).amin(0)
        return reward + task.discount * ~terminated * next_value

    def prior_loss(self, batch: TensorDict, latents: Tensor) -> Tensor:
        """Equation 4."""
        task = self.task_of(batch).detach()
        alive = F.pad(batch["mask"][..., None] & ~batch["next", "terminated"], (0, 0, 1, 0), value=True)
        sample = self.model.sample_prior(latents, task)
        value = self.model.value(latents, sample.action, task)
        self.update_scale(value[:, 0].detach())
        self.record(entropy=sample.entropy, value=value)
        return -self.mean_over_time(alive * self.prior_objective(batch, sample, value))

    def prior_objective(self, batch: TensorDict, sample: PriorSample, value: Tensor) -> Tensor:
        """The prior maximises this at z_0 … z_H, `[B, H + 1, 1]`: Q in units of the running scale, and its entropy."""
        objective = value / self.scale + self.entropy_weight * sample.entropy
        if not self.cloning_weight:
            return objective
        gap = batch["mask"][..., None] * (sample.action[:, :-1] - batch["action"]).square().sum(-1, keepdim=True)
        return objective - self.cloning_weight * F.pad(gap, (0, 0, 0, 1))  # no action is recorded at z_H

    def update_scale(self, values: Tensor) -> None:
        """S follows the range between the 5th and 95th percentiles of all ranks' values, and is at least 1."""
        low, high = outer_percentiles(distributed.concatenate(values))
        self.scale.lerp_((high - low).clamp(min=1), self.target_q.rate)

    def mean_over_time(self, values: Tensor) -> Tensor:
        """The mean of ρ^t·values, for `[..., T, features]`."""
        return (self.rho ** torch.arange(values.shape[-2], device=values.device)[:, None] * values).mean()

    def task_of(self, batch: TensorDict) -> TaskInputs:
        return self.model.task_inputs(batch["task"][:, 0] if self.spec.tasks else None)

    def critic_value(self, step: TensorDict) -> Tensor:
        task = self.model.task_inputs(step.get("task", None))
        inputs = join(self.model.encode(step.unsqueeze(1)["observation"], task), task, step["action"][:, None])
        return two_hot_value(self.model.q(inputs)).mean(0).flatten()

    def critic_discount(self, task: int) -> float:
        return self.model.discounts[task].item()

    def optimizations(self) -> dict[str, Optimization]:
        named, encoders = dict(self.model.named_parameters()), ("encoder.", "features.")
        rest = [parameter for name, parameter in named.items() if not name.startswith((*encoders, "prior."))]
        encoder = [parameter for name, parameter in named.items() if name.startswith(encoders)]
        groups = [*self.groups(rest), *self.groups(encoder, lr=self.lr * self.encoder_lr_scale)]
        optimizers = {
            "model": torch.optim.Adam(groups, self.lr, fused=True),
            "prior": torch.optim.Adam(self.model.prior.parameters(), self.lr, eps=1e-5, fused=True),
        }
        return {name: Optimization(adam, self.max_grad_norm, self.schedule) for name, adam in optimizers.items()}

    def policy(self) -> TDMPC2Policy:
        return TDMPC2Policy(self.spec, self.model, self.planner)
