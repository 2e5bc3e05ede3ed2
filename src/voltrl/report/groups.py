"""Runs are sorted into tasks and methods by their settings and their code. The user can rename and order those."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import PurePath
from statistics import fmean
from typing import Any

from voltrl.errors import did_you_mean, did_you_mean_setting, require
from voltrl.identity import UNRECORDED, Identity, decides_the_result
from voltrl.report.runs import Run

_TASK = ("env.kwargs.*", "env.max_episode_steps", "env.num_levels", "env.start_level", "env.difficulty", "env.tasks")
_NEVER = (
    *("experiment", "seed", "run_dir", "run_id", "ckpt_path", "inherit*", "env.id", "data.env_steps", "logger.*"),
    *("baseline_seconds", "objective"),
)


@dataclass(frozen=True)
class Group:
    """`title` names the task in figures and in the table of scores. `rank` is the method's place among all."""

    method: str
    task: str
    runs: list[Run]
    title: str
    rank: int = 0

    @property
    def counted(self) -> list[Run]:
        return [run for run in self.runs if run.counts]

    @property
    def is_fine_tuning(self) -> bool:
        """Whether it goes on from offline runs of the report. It is then no rival to the other methods."""
        return any(run.start for run in self.runs)

    @property
    def final(self) -> float:
        return fmean(run.outcome("final") for run in self.counted)

    @property
    def anchors(self) -> dict[str, float]:
        """The mean of each of `Run.anchors`, over the runs that have it."""
        each = [run.anchors for run in self.counted]
        names = dict.fromkeys(name for anchors in each for name in anchors)
        return {name: fmean(anchors[name] for anchors in each if name in anchors) for name in names}


def methods_of(groups: list[Group]) -> list[str]:
    return list(dict.fromkeys(group.method for group in sorted(groups, key=lambda group: (group.rank, group.method))))


def group_runs(runs: list[Run], ignore: Sequence[str] = ()) -> tuple[list[Group], list[str]]:
    """A method is named by its experiment, and by the settings in which that experiment's runs on one task differ.

    Runs of different code are different methods. The devices, the logging and the folder only tell apart repeats of
    one seed.
    """
    runs, keys = _with_short_paths(runs), sorted({key for run in runs for key in run.settings})
    for pattern in ignore:
        hint = did_you_mean_setting(pattern, keys)
        require(_among([*keys, "code"], [pattern]), f"No run has the setting {pattern}.{hint}")
    keys = [key for key in keys if not _among([key], [*ignore, *_NEVER])]
    names = {name for run in runs if run.identity for name in run.identity.callbacks}
    acting = [f"callbacks.{name}{below}" for name in names for below in ("", ".*")]
    incidental = [key for key in keys if key == "init_from" or not (decides_the_result(key) or _among([key], acting))]
    (task, titles), groups, notes = _tasks(runs, keys), [], []
    essential = [key for key in keys if key not in incidental and not _among([key], _TASK)]
    for (experiment,), ours in _split(runs, {run.name: _experiment(run, runs, essential) for run in runs}).items():
        by_task = _split(ours, task).values()
        own = [key for key in essential if not _is_the_seed(ours, key)]
        naming = [key for key in own if any(_differ(same_task, key) for same_task in by_task)]
        if others := [key for key in own if key not in naming and key != "data.dataset" and _differ(ours, key)]:
            notes.append(f"The runs of {experiment} differ between tasks in {', '.join(others)}.")
        versions = dict.fromkeys(task, "") if "code" in ignore else _code_versions(ours)
        if len(set(versions.values())) > 1:
            notes.append(f"The runs of {experiment} {_difference_of(ours)}. To pool them, add 'ignore=[code]'.")
        labels = _labels(ours, experiment, naming, versions)
        _tell_repeats_apart(ours, labels, task, incidental)
        for (method, name), members in _split(ours, labels, task).items():
            groups.append(Group(method, name, members, titles[name]))
    for group in groups:
        if len({run.settings["seed"] for run in group.counted}) < len(group.counted):
            notes.append(f"{group.method} has a seed more than once on {group.task}, so its intervals are too narrow.")
        if len(codes := {run.code for run in group.runs if run.code}) > 1:
            notes.append(f"{group.method} on {group.task} ran on different code: {', '.join(sorted(codes))}.")
    return sorted(groups, key=lambda group: (group.task, group.method)), notes


def _labels(runs: list[Run], experiment: str, keys: list[str], versions: dict[str, str]) -> dict[str, str]:
    """Label each run of one experiment with these settings, and with its code if that is all that sets it apart."""
    labels = {run.name: " ".join([experiment, *_short_settings(run, keys, runs)]) for run in runs}
    warm = [run for run in runs if run.settings.get("init_from")]
    if len(warm) < len(runs):
        labels |= {run.name: f"{labels[run.name]} warm-started" for run in warm}
    for alike in _split(runs, labels).values():
        if len({versions[run.name] for run in alike}) > 1:
            labels |= {run.name: f"{labels[run.name]} code={versions[run.name]}" for run in alike}
    return labels


def _tell_repeats_apart(runs: list[Run], labels: dict[str, str], task: dict[str, str], incidental: list[str]) -> None:
    """Where a seed occurs twice, add to the `labels` what differs: one of these settings, the commit or the folder."""
    seeds = {run.name: run.settings["seed"] for run in runs}
    for detail in (
        *({run.name: _settings(run, [key])[0] for run in runs} for key in incidental),
        {run.name: f"code={run.code}" for run in runs},
        {run.name: f"in {PurePath(run.name).parent}/" for run in runs},
    ):
        repeats = _split([run for run in runs if run.counts], task, seeds, labels).values()
        if any(len({detail[run.name] for run in same}) > 1 for same in repeats):
            labels |= {name: f"{label} {detail[name]}" for name, label in labels.items()}


def _experiment(run: Run, runs: list[Run], keys: list[str]) -> str:
    """A debug run stands apart from the real ones, or their labels would list every size that it makes smaller."""
    name = str(run.settings["experiment"])
    real = [other for other in runs if run.debug and not other.debug and other.settings["experiment"] == name]
    is_apart = real and all(any(_differ([run, other], key) for key in keys) for other in real)
    return " ".join([name, *_project_of(run, runs), *([f"debug={run.debug}"] if is_apart else [])])


def _project_of(run: Run, runs: list[Run]) -> list[str]:
    """A project's copy of a class has the original's name, so its package tells the two apart."""
    (package, kind), alike = _class_of(run), [o for o in runs if o.settings["experiment"] == run.settings["experiment"]]
    packages = {theirs for theirs, name in map(_class_of, alike) if name == kind}
    return [f"from {package}"] if package != "voltrl" and len(packages) > 1 else []


def _class_of(run: Run) -> tuple[str, str]:
    parts = str(run.settings.get("model._target_")).split(".")
    return parts[0], parts[-1]


def _with_short_paths(runs: list[Run]) -> list[Run]:
    """A dataset is called by its file's name, unless another path ends in the same. `init_from` loses the seed."""
    paths = {
        path for run in runs if isinstance(path := run.settings.get("data.dataset"), str) and PurePath(path).suffix
    }
    names = Counter(PurePath(path).name for path in paths)
    short = {path: {"data.dataset": PurePath(path).name} for path in paths if names[PurePath(path).name] == 1}

    def settings(run: Run) -> dict[str, Any]:
        origin = run.settings.get("init_from")
        origin = origin and re.sub(
            rf"(?<![\d.]){run.settings['seed']}(-[0-9a-f]{{6}})?(?=[/_-]|\.[a-z])", "*", str(origin)
        )
        return run.settings | short.get(str(run.settings.get("data.dataset")), {}) | {"init_from": origin}

    return [replace(run, settings=settings(run)) for run in runs]


def _tasks(runs: list[Run], keys: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return each run's task, and each task's title.

    A task is the environment, with those of its settings in which runs differ. Offline, the dataset is a part of the
    task, and gives it its title. An online run that has the same dataset shares that task.
    """
    names, titles = {}, {}
    for (env,), same_env in _split(runs, {run.name: run.settings.get("env.id") for run in runs}).items():
        naming = [key for key in _among(keys, _TASK) if _differ(same_env, key)]
        datasets = [_dataset(run) for run in same_env if run.is_offline and "data.dataset" in keys]
        for run in same_env:
            has_data = _dataset(run) in datasets
            dataset = ["data.dataset"] if has_data and len(set(datasets)) > 1 else []
            names[run.name] = name = " ".join([env or "no environment", *_settings(run, naming + dataset)])
            if has_data or name not in titles:
                titles[name] = " ".join([_dataset(run), *_settings(run, naming)]) if has_data else name
    counts = Counter(titles.values())
    return names, {name: title if counts[title] == 1 else name for name, title in titles.items()}


def _dataset(run: Run) -> str:
    dataset = run.settings.get("data.dataset")
    return " + ".join(PurePath(str(each)).name for each in dataset) if isinstance(dataset, list) else str(dataset)


def _short_settings(run: Run, keys: list[str], others: list[Run]) -> list[str]:
    """A key loses its section, a number its fourth digit and a path its folders, unless that makes two alike."""
    ends, texts = Counter(key.rpartition(".")[2] for key in keys), []
    for key in keys:
        name, _, full = _settings(run, [key])[0].partition("=")
        forms = {_settings(other, [key])[0]: _short(other.settings.get(key)) for other in others}
        end, is_clear = key.rpartition(".")[2], len(set(forms.values())) == len(forms)
        texts.append(f"{end if ends[end] == 1 else name}={_short(run.settings.get(key)) if is_clear else full}")
    return texts


def _short(value: Any) -> str:
    if isinstance(value, str):
        return re.split(r"[/.:]", value)[-1] if re.fullmatch(r"[\w.]+[.:][A-Z]\w*", value) else PurePath(value).name
    return json.dumps(float(f"{value:.3g}") if isinstance(value, float) else value)


def _settings(run: Run, keys: list[str]) -> list[str]:
    values = {key.removeprefix("model.").removeprefix("env.kwargs."): run.settings.get(key) for key in keys}
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items()]


def _is_the_seed(runs: list[Run], key: str) -> bool:
    return "seed" in key and all(run.settings.get(key) == run.settings["seed"] for run in runs)


def _differ(runs: list[Run], key: str) -> bool:
    values = [run.settings.get(key) for run in runs]
    return any(value != values[0] for value in values)


def _among(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [key for key in keys if any(fnmatchcase(key, pattern) for pattern in patterns)]


def _split(runs: list[Run], *facts: Mapping[str, Hashable]) -> dict[Any, list[Run]]:
    """Return the runs that agree in all the `facts`, which are by the runs' names."""
    parts = defaultdict(list)
    for run in runs:
        parts[tuple(fact[run.name] for fact in facts)].append(run)
    return parts


def _code_versions(runs: list[Run]) -> dict[str, str]:
    """Name each run's version. Runs share one if no file differs between them, although each task may add its own."""
    versions: dict[str, Identity] = {}
    names = {}
    for run in runs:
        if (own := run.identity) is None:
            names[run.name] = UNRECORDED
            continue
        alike = (name for name, other in versions.items() if own.earlier == other.earlier and not _edited(own, other))
        names[run.name] = name = next(alike, "+".join([*own.earlier, own.version]))
        versions[name] = Identity([], versions.get(name, own).parts | own.parts, earlier=own.earlier)
    return names


def _difference_of(runs: list[Run]) -> str:
    """Return the rest of a sentence about runs of several versions."""
    known = list({run.identity.version: run.identity for run in runs if run.identity}.values())
    if files := sorted({name for first in known for second in known for name in _edited(first, second)}):
        return f"differ in {', '.join(files[:5])}{' and more' if len(files) > 5 else ''}"
    return "include some whose code changed while they ran, or was not recorded"


def _edited(first: Identity, second: Identity) -> list[str]:
    """A callback's settings are left out, because a label shows those."""
    shared = [name for name in first.parts.keys() & second.parts.keys() if not name.startswith("callbacks.")]
    return [name for name in shared if first.parts[name] != second.parts[name]]


def named_and_ordered(groups: list[Group], labels: Mapping[str, str], order: Sequence[str]) -> list[Group]:
    """An experiment's name stands for all of its variants. What `order` leaves out follows, by the alphabet."""
    methods = {group.method: str(group.runs[0].settings["experiment"]) for group in groups}
    titles = {group.title: group.task for group in groups}
    known = list(dict.fromkeys([*methods, *methods.values(), *titles, *titles.values()]))
    for key, names, choices in (("labels", labels, known), ("order", order, [*known, *labels.values()])):
        for name in names:
            require(
                name in choices,
                f"{key}= has {name}, which is no method or task of these runs.{did_you_mean(name, choices)}\n"
                f"The methods are: {'; '.join(sorted(methods))}.\nThe tasks are: {'; '.join(titles)}.",
            )
    new_methods = {
        method: labels.get(method, labels.get(experiment, experiment) + method.removeprefix(experiment))
        for method, experiment in methods.items()
    }
    new_titles = {title: labels.get(title, labels.get(task, title)) for title, task in titles.items()}
    for renamed in (new_methods, new_titles):
        label, count = Counter(renamed.values()).most_common(1)[0]
        require(count == 1, f"labels= gives {count} things the name {label}. To pool runs, use ignore=[KEY].")

    def place(*names: str | None) -> tuple[int, str | None]:
        return next((order.index(name) for name in names if name in order), len(order)), names[0]

    ranked = sorted(methods, key=lambda old: place(old, new_methods[old], methods[old], labels.get(methods[old])))
    rows = sorted(titles, key=lambda old: place(old, new_titles[old], titles[old]))
    return [
        replace(group, method=new_methods[group.method], title=new_titles[group.title], rank=ranked.index(group.method))
        for group in sorted(groups, key=lambda group: (rows.index(group.title), ranked.index(group.method)))
    ]
