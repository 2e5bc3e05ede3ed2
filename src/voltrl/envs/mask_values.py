"""This file converts the action masks that an environment gives to rows of flags, or refuses them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from voltrl.core.composite import Composite, named_parts
from voltrl.core.record import on_host
from voltrl.envs.actions import Actions
from voltrl.envs.arrays import as_numbers, describe
from voltrl.errors import UserError

OR_IGNORE = "or set env.action_masks=false to ignore the masks."


class MaskValues:
    """A row has a flag for each option of each choice. A mask comes as such a row, or nested as the actions are."""

    def __init__(self, name: str, actions: Actions) -> None:
        self._name, self._action, self.choices = name, actions.space, actions.space.choices
        self._parts = self._action.parts if isinstance(self._action, Composite) else self._action
        self.size, self.firsts = sum(self.choices), np.cumsum([0, *self.choices[:-1]])
        self._declared = actions.declared
        self._has_one_order = _has_one_order(self._parts, actions.declared)

    def rows(self, masks: Sequence[Any], steps: Sequence[int] | np.ndarray, is_over: Any) -> np.ndarray:
        """Return `[len(masks), size]`. Where an episode `is_over`, a mask may be None or leave a choice no option."""
        flags = np.empty((len(masks), self.size), bool)
        for row, mask in enumerate(masks):
            if mask is None and not is_over[row]:
                raise UserError(
                    f"{self._name} gave no action mask at step {steps[row]} of an episode.\n"
                    f"Give one after every reset and every step, {OR_IGNORE}"
                )
            flags[row] = True if mask is None else self.row(mask)
        has_option = np.logical_or.reduceat(flags, self.firsts, 1)
        if has_option.all():
            return flags
        for row, choice in np.argwhere(~has_option & ~np.asarray(is_over)[:, None]):
            which = "no action" if len(self.choices) == 1 else f"no option of choice {choice}"
            raise UserError(
                f"The action mask of {self._name} allows {which} at step {steps[row]} of an episode that goes on.\n"
                "End the episode there, or always allow one option, such as waiting."
            )
        return flags | ~has_option.repeat(self.choices, 1)

    def row(self, mask: Any) -> np.ndarray:
        is_usual = isinstance(mask, np.ndarray) and mask.shape == (self.size,) and mask.dtype.kind in "fiub"
        values = mask if is_usual and self._has_one_order else self._flat(self._parts, self._declared, mask)
        flags = values.astype(bool)
        if values.dtype != bool and (flags != values).any():
            raise UserError(
                f"{self._name} gave an action mask with the value {values[flags != values][0]}. A mask has 1 or True "
                f"for an allowed option, and 0 or False for any other.\nCorrect it, {OR_IGNORE}"
            )
        return flags

    def allows(self, flags: np.ndarray, actions: np.ndarray) -> bool:
        """Whether each row of `flags` allows its action, which is in our units."""
        chosen = actions.reshape(len(flags), -1)[:, self._action.continuous :].astype(np.int64)
        return bool(flags[np.arange(len(flags))[:, None], chosen + self.firsts].all())

    def choose_first(self, flags: np.ndarray, actions: np.ndarray) -> None:
        """Set each choice of the `actions` to its first allowed option."""
        chosen = [part.argmax(1) for part in np.split(flags, self.firsts[1:], 1)]
        actions.reshape(len(flags), -1)[:, self._action.continuous :] = np.stack(chosen, 1)

    def _flat(self, parts: Any, declared: Any, mask: Any) -> np.ndarray:
        """As in Gymnasium's `sample`, a part whose mask is None has no limits."""
        choices = _choices(parts)
        if mask is None or not choices:
            return np.ones(sum(choices), bool)
        if isinstance(parts, dict) and isinstance(mask, Mapping):
            if all(key in mask for key, part in parts.items() if _choices(part)):
                return np.concatenate([self._flat(part, declared[key], mask.get(key)) for key, part in parts.items()])
        elif isinstance(parts, tuple) and _is_nested(mask) and len(mask) == len(parts):
            return np.concatenate([self._flat(*each) for each in zip(parts, declared, mask, strict=True)])
        pieces = list(_pieces(mask))
        sizes = tuple(-1 if piece is None else len(piece) for piece in pieces)
        if -1 in sizes or sum(sizes) != sum(choices) or not (1 in (len(sizes), len(choices)) or sizes == choices):
            raise self._wrong_size(mask, sizes)
        if not _has_one_order(parts, declared):
            raise UserError(
                f"{self._name} gave one flat action mask for a Dict of actions whose keys are not in alphabetical "
                f"order, so the order of its flags is unclear.\nGive a dict with a mask for each key, {OR_IGNORE}"
            )
        return np.concatenate(pieces)  # type: ignore[arg-type]

    def _wrong_size(self, mask: Any, sizes: tuple[int, ...]) -> UserError:
        came = describe(mask) if -1 in sizes else f"{' + '.join(map(str, sizes[:20]))} flags"
        split = f" ({' + '.join(map(str, self.choices))})" if 1 < len(self.choices) <= 20 else ""
        return UserError(
            f"{self._name} gave {came} as its action mask. Its actions are {self._declared}, so it must give "
            f"{self.size} flags{split}, one for each option of each choice.\nCorrect the mask, {OR_IGNORE}"
        )


def mask_of_each(masks: Any, count: int) -> list[Any]:
    """Split the masks of a batched simulator into one for each copy. A mask without a batch axis is for all of them."""
    if isinstance(masks, Mapping):
        columns = {key: mask_of_each(part, count) for key, part in masks.items()}
        return [{key: column[row] for key, column in columns.items()} for row in range(count)]
    if isinstance(masks, tuple):
        return list(zip(*(mask_of_each(part, count) for part in masks), strict=True))
    masks = on_host(masks).numpy() if isinstance(masks, Tensor) else masks
    has_rows = _is_nested(masks) or (isinstance(masks, np.ndarray) and masks.ndim > 1)
    return list(masks) if has_rows and len(masks) == count else [masks] * count


def _choices(parts: Any) -> tuple[int, ...]:
    return tuple(count for _, part in named_parts(parts) for count in part.choices)


def _is_nested(mask: Any) -> bool:
    if isinstance(mask, np.ndarray):
        return mask.dtype == object and mask.ndim > 0
    return isinstance(mask, tuple | list) and any(each is None or hasattr(each, "__len__") for each in mask)


def _pieces(mask: Any) -> Iterator[np.ndarray | None]:
    """Yield the innermost rows of numbers, and None for anything else."""
    if _is_nested(mask):
        for inner in mask:
            yield from _pieces(inner)
    elif (array := as_numbers(mask)) is None or not array.size:
        yield None
    else:
        array = np.atleast_1d(array.squeeze())
        yield from array.reshape(-1, array.shape[-1])


def _has_one_order(parts: Any, declared: Any) -> bool:
    """Whether the choices come in the same order in the environment's space as in ours, whose keys are sorted."""
    if isinstance(parts, tuple):
        return all(map(_has_one_order, parts, declared))
    if not isinstance(parts, dict):
        return True
    keys = [key for key in declared.spaces if _choices(parts[key])]
    return keys == sorted(keys) and all(_has_one_order(parts[key], declared[key]) for key in keys)
