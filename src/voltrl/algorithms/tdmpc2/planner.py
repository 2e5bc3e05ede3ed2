"""TD-MPC2 acts by model predictive path integral control in the latent space, for a batch of environments at once."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.algorithms.tdmpc2.networks import TaskInputs, WorldModel, join
from voltrl.core import Policy, Spec, map_tree
from voltrl.functional import draw_category, two_hot_value


class Plan(NamedTuple):
    """The action to take, `[B, A]`, and the Gaussian over action sequences that the planner ended at, `[B, H, A]`."""

    action: Tensor
    mean: Tensor
    std: Tensor


@dataclass(frozen=True)
class Planner:
    """Action sequences are `[B, N, H, A]`: environments, candidates, horizon and action. See `TDMPC2` for the rest."""

    horizon: int
    iterations: int
    samples: int
    elites: int
    prior_samples: int
    temperature: float
    min_std: float
    max_std: float

    def plan(self, model: WorldModel, latent: Tensor, task: TaskInputs, previous: Tensor, *, explore: bool) -> Plan:
        """Plan from z `[B, 1, L]`, starting at the last step's mean `[B, H, A]`."""
        mask, rows = task.action_mask[:, None], torch.arange(latent.shape[0], device=latent.device)
        from_prior = self.prior_sequences(model, latent, task)
        mean = torch.cat([previous[:, 1:], torch.zeros_like(previous[:, :1])], 1)[:, None]
        std = torch.full_like(mean, self.max_std)
        for _ in range(self.iterations):
            noise = torch.randn(mean.shape[0], self.samples - self.prior_samples, *mean.shape[2:], device=mean.device)
            candidates = torch.cat([from_prior, (mean + std * noise).clamp(-1, 1)], 1) * mask
            returns, best = self.returns(model, latent, candidates, task).nan_to_num(0).topk(self.elites)
            elites = candidates[rows[:, None], best]
            weights, mean, std = self.refit(returns, elites)
            mean, std = mean * mask, std * mask
        action = elites[rows, draw_category(weights), 0]
        if explore:
            action = action + std[:, 0, 0] * torch.randn_like(action)
        return Plan(action.clamp(-1, 1), mean[:, 0], std[:, 0])

    def prior_sequences(self, model: WorldModel, latent: Tensor, task: TaskInputs) -> Tensor:
        latent = latent.expand(-1, self.prior_samples, -1)
        actions = [model.sample_prior(latent, task).action]
        for _ in range(self.horizon - 1):
            latent = model.dynamics(join(latent, task, actions[-1]))
            actions.append(model.sample_prior(latent, task).action)
        return torch.stack(actions, 2)

    def returns(self, model: WorldModel, latent: Tensor, candidates: Tensor, task: TaskInputs) -> Tensor:
        """G = Σ γ^t·alive_t·r_t + γ^H·alive_H·Q(z_H, a ∼ π), `[B, N]`."""
        total, weight = torch.zeros_like(candidates[:, :, 0, :1]), torch.ones_like(task.discount)
        for action in candidates.unbind(2):
            reward, latent = model.predict(latent, action, task)
            total, weight = total + weight * two_hot_value(reward), weight * task.discount
            if model.termination is not None:
                weight = weight * (model.termination(join(latent, task)) <= 0)
        return (total + weight * model.value(latent, model.sample_prior(latent, task).action, task))[..., 0]

    def refit(self, returns: Tensor, elites: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weights w ∝ exp(temperature·G) `[B, K]`, and the elites' weighted mean and deviation `[B, 1, H, A]`."""
        weights = (self.temperature * returns).softmax(1)
        mean = (weights[..., None, None] * elites).sum(1, keepdim=True)
        variance = (weights[..., None, None] * (elites - mean).square()).sum(1, keepdim=True)
        return weights, mean, variance.sqrt().clamp(self.min_std, self.max_std)


class TDMPC2Policy(Policy):
    """Plans at every step, or without a planner follows the prior. Its state is the last plan, to start the next from.

    A planned action is one of the best sequences drawn by weight, so it is random even without exploration.
    """

    def __init__(self, spec: Spec, model: WorldModel, planner: Planner | None) -> None:
        super().__init__(spec)
        self.model, self.planner = model, planner

    def initial_state(self, count: int) -> TensorDict:
        if self.planner is None:
            return super().initial_state(count)
        return TensorDict(
            plan=torch.zeros(count, self.planner.horizon, self.spec.action.size), batch_size=[count], device=self.device
        )

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        task = self.model.task_inputs(step.get("task", None))
        observation = map_tree(lambda _, values: values[:, None], self.spec.observation, step["observation"])
        latent = self.model.encode(observation, task)
        if self.planner is None:
            sample = self.model.sample_prior(latent, task)
            return TensorDict({"action": (sample.action if explore else sample.mean_action)[:, 0]}, step.shape), state
        plan = self.planner.plan(self.model, latent, task, state["plan"] * ~step["is_init"][..., None], explore=explore)
        return TensorDict(self.outputs(plan), step.shape), TensorDict({"plan": plan.mean}, step.shape, self.device)

    def outputs(self, plan: Plan) -> dict[str, Tensor]:
        """Whatever a subclass adds, such as `plan.mean[:, 0]`, becomes a column of the replay."""
        return {"action": plan.action}
