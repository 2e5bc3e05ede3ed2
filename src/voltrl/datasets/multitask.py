"""This module checks multi-task data against a task set, or infers the tasks if there is no set."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from voltrl.core.spec import Box, Spec, Task
from voltrl.datasets.episodes import Episodes
from voltrl.errors import UserError, require

_MOST_TASKS = 100_000
_FIX = "Set env.id to the task set that the data was recorded for, with its tasks in the same order."


def infer_tasks(episodes: Episodes, spec: Spec) -> Spec:
    """Return `spec` with tasks inferred from the data. A task's actions end at the last column that the task uses."""
    assert episodes.tasks is not None
    if not (isinstance(spec.observation, Box) and len(spec.observation.shape) == 1 and isinstance(spec.action, Box)):
        return spec
    require(
        0 <= episodes.tasks.min() <= episodes.tasks.max() < _MOST_TASKS,
        "The data's task ids must count from 0. Renumber them, or leave them out with +data.columns.tasks=null.",
    )
    tasks, low, high = [], spec.action.low, spec.action.high
    for number, width in enumerate(_used_widths(episodes)[:, 1].tolist()):
        size, lengths = width or spec.action.size, episodes.lengths[episodes.tasks == number]
        action = Box((size,), "float32", low[:size], high[:size])
        own = replace(spec, action=action, episode_length=int(lengths.max()) if len(lengths) else None)
        tasks.append(Task(f"task {number}", own))
    return replace(spec, tasks=tuple(tasks))


def check_tasks(episodes: Episodes, spec: Spec, dataset: str, env: str) -> Episodes:
    """Refuse task ids and observation widths that the task set lacks, and note the tasks that the data lacks."""
    ids, count = episodes.tasks, len(spec.tasks)
    if not count:
        several = ids is not None and ids.min() != ids.max()
        return episodes.noting(f"The data has several tasks, and is read as one for {env}.") if several else episodes
    if ids is None:
        raise UserError(
            f"{dataset} has no task ids, and {env} is a set of {count} tasks.\nName their array with "
            f"+data.columns.tasks=KEY, or record the data with: voltrl collect env.id={env}"
        )
    if (wrong := np.flatnonzero((ids < 0) | (ids >= count))).size:
        raise UserError(
            f"{dataset} has task id {ids[wrong[0]]} in episode {wrong[0]:,}, and {env} has only the ids 0 to "
            f"{count - 1}.\n{_FIX}"
        )
    for number, (task, used) in enumerate(zip(spec.tasks, _used_widths(episodes).tolist(), strict=False)):
        require(
            used[0] <= task.spec.feature_size,
            f"Task {number} of {env} is {task.name}, with {task.spec.feature_size} observation values, and in "
            f"{dataset} it uses {used[0]}.\n{_FIX}",
        )
        if used[1] > task.spec.action.size:
            episodes = episodes.noting(
                f"{task.name} has {task.spec.action.size} action values, and its padding is not 0."
            )
    present = set(np.unique(ids).tolist())
    if missing := [task.name for number, task in enumerate(spec.tasks) if number not in present]:
        names = ", ".join(missing[:4]) + (", …" if len(missing) > 4 else "")
        episodes = episodes.noting(f"Warning: {len(missing)} of the {count} tasks have no episodes ({names}).")
    return episodes


def _used_widths(episodes: Episodes) -> np.ndarray:
    """Return `[ids, 2]`: each task's observation width and action width, without trailing columns that are always 0."""

    def produce() -> Iterator[dict[str, np.ndarray]]:
        assert episodes.tasks is not None
        widths = np.zeros((int(episodes.tasks.max()) + 1, 2), np.int64)
        for part in episodes.parts():
            for column, array in enumerate((part.observations, part.actions)):
                used = np.logical_or.reduceat(array.reshape(len(array), -1) != 0, part.first_steps)
                np.maximum.at(widths[:, column], part.tasks, (used * np.arange(1, used.shape[1] + 1)).max(1))  # type: ignore[arg-type]
        yield {"widths": widths}

    title = "Checking the tasks" if episodes.store.on_disk else ""
    return episodes.store.keep("task-widths", produce, title=title)["widths"]
