"""Everything that acts does so through a `Policy`."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

from voltrl.core.composite import Composite, mask_rows, one_action
from voltrl.core.record import on_host
from voltrl.core.spaces import Text
from voltrl.core.spec import BESIDE_MASK, MASK, Spec
from voltrl.errors import UserError, did_you_mean, require
from voltrl.graphs.function import NO_GRAPH, CompileState, GraphedFunction
from voltrl.system.tree import Tree, leaves, map_tree

_WITHOUT_MODES = {nn.Linear, nn.Conv2d, nn.LayerNorm, nn.Sequential, nn.Tanh, nn.ReLU, nn.ELU, nn.SiLU}


class Policy(nn.Module):
    """Maps a batch of observations to actions.

    The caller holds the state (a history, a latent, a plan), so one policy can serve collection and evaluation at once.
    A subclass writes torch's `forward`, and `initial_state` if it has a state. A user calls `act`.

    Args:
        spec: The task's spaces.
        reads: The same with only the parts of the observation that the policy needs. By default it needs all.
    """

    _graphs: GraphedFunction | None = None

    def __init__(self, spec: Spec, reads: Spec | None = None) -> None:
        super().__init__()
        self.spec, self._reads = spec, reads
        self._act_state: TensorDict | None = None

    @property
    def reads(self) -> Spec:
        """The spec of what `act` and an exported file need. It lacks the parts that only a critic reads."""
        return self._reads or self.spec

    @property
    def device(self) -> torch.device:
        return self._members[1].device

    @cached_property
    def _members(self) -> tuple[list[nn.Module], torch.Tensor]:
        """Keep the modules that may have a training mode, and a weight. A search at each step would be slow."""
        return [each for each in self.modules() if type(each) not in _WITHOUT_MODES], next(
            self.parameters(), torch.empty(0)
        )

    def initial_state(self, count: int) -> TensorDict:
        """The state of `count` episodes that are about to start."""
        return TensorDict(batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        """From `observation`, `is_init` and any `task`, all `[B]`, to an output and the next state.

        The output has the `action`. Any other entry in it becomes a column of the replay or the rollout.
        """
        raise NotImplementedError

    def act_batch(
        self, observation: Tree, is_init: Any, state: TensorDict, *, explore: bool, task: Any = None
    ) -> tuple[TensorDict, TensorDict]:
        """Call `forward` without gradients or dropout, on a batch in our units. The caller holds the state."""
        if self._graphs is not None and self.has_fixed_shapes(explore=explore):
            inputs, device = [observation, is_init, task], self.device
            if device.type != "cpu":
                inputs = [each if each is None else map_tree(partial(_as_tensor, device), each) for each in inputs]
            if self.spec.has_text:
                inputs[0] = self._embedded(self.spec.observation, inputs[0])
            if (result := self._graphs(*inputs, state, explore)) is not NO_GRAPH:
                return result
        return self._act_eagerly(observation, is_init, task, state, explore)

    @property
    def is_compiled(self) -> bool:
        return self._graphs is not None

    def has_fixed_shapes(self, *, explore: bool) -> bool:
        """If this is true, each size of a batch would need a graph of its own."""
        return self._graphs is not None and (explore or not self._only_to_explore)

    def use_graphs(self, backend: str, history: CompileState, *, only_to_explore: bool) -> None:
        """Have `act_batch` compile `forward`. `Algorithm.enable_compile` sees to this."""
        name, ignored = f"{type(self).__name__}.forward", ("_act_state",)
        options: dict[str, Any] = {"ignored": ignored, "history": history, "takes_arrays": True}
        self._graphs = GraphedFunction(self._act_eagerly, name, self, backend, **options)
        self._only_to_explore = only_to_explore

    def graphs_for(self, function: Any, name: str, root: Any) -> GraphedFunction | None:
        """If this policy is compiled, compile a method of `root` that calls it, in the same way."""
        return self._graphs and GraphedFunction(
            function, name, root, self._graphs.backend, history=self._graphs.history
        )

    def compile(self, backend: str = "inductor") -> None:
        """Have `act` run as a compiled graph. Its first call takes up to a minute, unless the cache has the graph."""
        self.use_graphs(backend, CompileState(), only_to_explore=False)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has weights of its own, which the graphs do not know."""
        return {name: value for name, value in super().__getstate__().items() if name != "_graphs"}

    def _embedded(self, space: Any, values: Any) -> Any:
        """A graph cannot read text, so it is given the embeddings."""
        if isinstance(space, dict):
            return {key: self._embedded(part, values[key]) for key, part in space.items() if key in values}
        is_text = isinstance(space, Text) and self.text_encoder is not None
        return self.text_encoder(_as_tensor(self.device, values)) if is_text else values

    def _act_eagerly(
        self, observation: Tree, is_init: Any, task: Any, state: TensorDict, explore: bool
    ) -> tuple[TensorDict, TensorDict]:
        inputs = {"observation": observation, "is_init": is_init[:, None]}
        inputs |= {} if task is None else {"task": task}
        device = self.device
        step = TensorDict(map_tree(partial(_as_tensor, device), inputs), [len(is_init)], device)
        training = [module for module in self._members[0] if module.training]
        for module in training:
            vars(module)["training"] = False  # a Module's own __setattr__ costs as much as a small layer
        try:
            with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
                return self(step, state, explore=explore)
        finally:
            for module in training:
                vars(module)["training"] = True

    def reset(self) -> None:
        """Start a new episode for `act`."""
        self._act_state = None

    def act(
        self, observation: Any, *, explore: bool = False, task: int | str | None = None, action_mask: Any = None
    ) -> Any:
        """The action for one observation, or for a batch of them: NumPy in and out, in the environment's units.

        Text is given as a string. If the task's masks are not in its observations, pass each as `action_mask`.
        A policy for a task set also needs the `task`'s id or name. Padding is added and removed here.
        If training used Gymnasium's `NormalizeObservation`, give the raw observation: it is normalised here.
        """
        is_in_observation = isinstance(observation, Mapping) and observation.get(MASK) is not None
        require(
            not self.spec.has_mask or action_mask is not None or is_in_observation,
            "This policy was trained with action masks, and without one it could choose a forbidden action.\n"
            'Pass the mask, as in act(observation, action_mask=info["action_mask"]). Ones allow every action.',
        )
        number = self.task_number(task)
        own = self.reads if number is None else self.spec.tasks[number].spec
        is_padded = number is not None and np.shape(observation)[-1:] == (self.spec.feature_size,)
        encoded, count = as_batch(self.spec if is_padded else own, observation, action_mask)
        encoded = self.spec.normalize_observation(encoded)
        if number is not None:
            encoded = np.pad(encoded, ((0, 0), (0, self.spec.feature_size - encoded.shape[1])))
        size = 1 if count is None else count
        is_init, tasks = np.full(size, self._act_state is None), None if number is None else np.full(size, number)
        state = self.initial_state(size) if self._act_state is None else self._act_state
        require(len(state) == size, f"act() got {size} observations after {len(state)}. Call reset() in between.")
        output, self._act_state = self.act_batch(encoded, is_init, state, explore=explore, task=tasks)
        actions = on_host(output["action"]).numpy()
        actions = own.action.decode(actions if number is None else actions[:, : own.action.size])
        return one_action(actions, 0) if count is None else actions

    def embed(self, text: str | list[str]) -> np.ndarray:
        """Return the embedding of an instruction, or of each in a list. An exported policy takes it for the text."""
        require(
            self.text_encoder is not None, "This policy was trained without text observations, so it reads no text."
        )
        length = max(len(each.encode()) for each in ([text] if isinstance(text, str) else text)) + 1
        return self.text_encoder(torch.from_numpy(Text(length).encode(text))).numpy()

    @property
    def text_encoder(self) -> Any:
        return next((each for each in self._members[0] if hasattr(each, "embed_text")), None)

    def task_number(self, task: int | str | None) -> int | None:
        """The id of a task of the set, from its id or name."""
        names = [member.name for member in self.spec.tasks]
        if not names:
            require(task is None, "This policy is for a single task. Leave out task=.")
            return None
        if isinstance(task, str) and task in names:
            return names.index(task)
        require(
            task in range(len(names)),
            f"This policy is for {len(names)} tasks, and got task={task!r}.{did_you_mean(str(task), names)} "
            f"Give an id from 0 to {len(names) - 1}, or a name such as {names[0]!r}.",
        )
        return int(task or 0)


def _as_tensor(device: torch.device, values: Any) -> torch.Tensor:
    """For an array on the CPU, `from_numpy` takes a third of the time of `as_tensor`."""
    is_quick = device.type == "cpu" and isinstance(values, np.ndarray)
    return torch.from_numpy(values) if is_quick else torch.as_tensor(values, device=device)


def as_batch(spec: Spec, observation: Any, action_mask: Any = None) -> tuple[Tree, int | None]:
    """The encoded observation with a batch axis, and that axis's size if it came with one. No mask allows all."""
    if not spec.has_mask:
        require(action_mask is None, "This model was trained without action masks, so it takes no action_mask.")
        return _as_batch(spec, observation)
    assert isinstance(spec.observation, dict)
    own = {key: space for key, space in spec.observation.items() if key != MASK}
    if isinstance(observation, Mapping) and action_mask is None:
        action_mask = observation.get(MASK)
    is_bare = list(own) == [BESIDE_MASK] and not isinstance(observation, Mapping)
    encoded, count = _as_batch(replace(spec, observation=own), {BESIDE_MASK: observation} if is_bare else observation)
    parts = spec.action.parts if isinstance(spec.action, Composite) else spec.action
    mask = mask_rows(parts, action_mask, 1 if count is None else count)
    has_option = np.logical_or.reduceat(mask, np.cumsum([0, *spec.action.choices[:-1]]), 1)
    require(has_option.all(), "This action_mask allows no action.")
    return {**encoded, MASK: mask}, count


def _as_batch(spec: Spec, observation: Any) -> tuple[Tree, int | None]:
    expected = f"This model is for {spec}"
    try:
        encoded = spec.encode_observation(observation)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"{expected}, and cannot read this observation ({error!r}).") from None
    shapes = [array.shape for _, array in leaves(encoded)]
    wanted = [space.shape for _, space in leaves(spec.observation)]
    if shapes == wanted:
        return map_tree(lambda array: array[None].copy(), encoded), None
    batch = shapes[0][:1]
    require(shapes == [batch + shape for shape in wanted], f"{expected}, but got shapes {shapes}.")
    return map_tree(np.copy, encoded), batch[0]


class RandomPolicy(Policy):
    """Draws uniformly from the allowed actions."""

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        mask = self.spec.action_mask(step["observation"])
        return TensorDict({"action": self.spec.random_actions(len(step), mask)}, step.shape), state
