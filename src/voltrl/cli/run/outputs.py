"""A finished run or an evaluation leaves these outputs: `result.json`, a learning curve and a closing line."""

import json
import math
from pathlib import Path
from typing import Any

import rich
from rich.box import SIMPLE_HEAD
from rich.table import Column, Table
from rich.text import Text

from voltrl.checkpoint.format import Checkpoint
from voltrl.core import EnvConfig
from voltrl.envs.task_sets import tasks_of
from voltrl.evaluation.baselines import baselines_for
from voltrl.evaluation.result import result_of
from voltrl.system.console import say
from voltrl.system.files import save_figure, write_file
from voltrl.system.metrics_file import UnreadableTableError, read_metrics
from voltrl.system.variables import concealed


def write_result(
    folder: Path,
    checkpoint: Checkpoint,
    env: EnvConfig | None,
    evaluation: dict[str, Any],
    max_length: int | None = None,
    baseline_seconds: float | None = 0,
    **facts: Any,
) -> dict[str, Any]:
    """Write the evaluation of the checkpoint's weights. `facts` add to or replace what the checkpoint says."""
    result = _written(folder, result_of(checkpoint, env, evaluation) | facts)
    if env is None or not evaluation or baseline_seconds == 0:
        return result
    # The result is on disk by now, whatever the simulator does next.
    episodes = evaluation["episodes"] // (len(tasks_of(env)) or 1)
    return _written(folder, result | {"baselines": baselines_for(env, episodes, max_length, baseline_seconds)})


def _written(folder: Path, result: dict[str, Any]) -> dict[str, Any]:
    strict = json.loads(json.dumps(concealed(result)), parse_constant=lambda _: None)  # JSON has no NaN and no infinity
    write_file(folder / "result.json", f"{json.dumps(strict, indent=2)}\n".encode())
    return result


def show_result(result: dict[str, Any]) -> None:
    if result["return_mean"] is None:
        say(f"{'Result':<12}{result['updates']:,} updates, not evaluated")
        return
    if "tasks" in result:
        show_tasks(result["tasks"])
    text = f"return {result['return_mean']:.1f} ± {result['return_std']:.1f} over {result['episodes']} episodes"
    text += f" of {result['env']} on unseen levels" if "training_levels" in result else f" of {result['env']}"
    if "success" in result and "tasks" not in result:
        text += f", success {result['success']:.0%}"
    if result["score"] is not None:
        text += f", normalised score {result['score']:.1f}"
    if result["data_return"] is not None:
        text += f" (the data's mean return is {result['data_return']:.1f})"
    say(f"{'Result':<12}{text}", style="bold")
    if cut := result.get("episodes_cut"):
        say(f"{'':<12}{cut} of those episodes were cut short, so the return is only that of their first steps")
    if result.get("reward_is_shaped"):
        say(f"{'':<12}that is the simulator's own reward, before the wrappers change it")
    if training := result.get("training_levels"):
        returns = f"{training['return_mean']:.1f} ± {training['return_std']:.1f}"
        say(f"{'':<12}return {returns} on the training levels, a gap of {result['generalization_gap']:.1f}")
    for name, variant in result.get("variants", {}).items():
        say(f"{'':<12}return {_shown(variant['return_mean'])} ± {_shown(variant['return_std'])} in the variant {name}")
    if blind := result.get("baselines"):
        random, constant = (_shown(blind[name]["return_mean"]) for name in ("random", "constant"))
        action = f" ({blind['constant']['action']})" if "action" in blind["constant"] else ""
        say(f"{'Baselines':<12}a random policy returns {random}, and the best constant action{action} {constant}")


def _shown(value: float | None) -> str:
    return "no finite value" if value is None else f"{value:.1f}"


def show_tasks(tasks: dict[str, dict[str, Any]]) -> None:
    table = Table("Task", *(Column(name, justify="right") for name in ("Return", "Success", "Score")), box=SIMPLE_HEAD)
    for name, task in tasks.items():
        success, score = task.get("success"), task["score"]
        returns = f"{task['return_mean']:.1f} ± {task['return_std']:.1f}"
        table.add_row(
            Text(name), returns, "" if success is None else f"{success:.0%}", "" if score is None else f"{score:.1f}"
        )
    lines = rich.get_console().render_lines(table, pad=False)
    say("\n".join("".join(segment.text for segment in line).rstrip() for line in lines))


def draw_curve(folder: Path, title: str, data_return: float | None) -> None:
    """Plot the evaluations in `metrics.csv` to `media/learning_curve.png`, or the losses if there are none."""
    from matplotlib.figure import Figure

    try:
        rows = [row for row in read_metrics(folder / "metrics.csv") if "env_steps" in row]
    except UnreadableTableError as error:
        return say(f"Warning: {error}\nThe learning curve is not drawn.")
    x_name, x_label = (
        ("env_steps", "environment steps") if rows and float(rows[-1]["env_steps"]) else ("step", "updates")
    )

    def series(name: str) -> tuple[list[float], list[float]]:
        return [float(row[x_name]) for row in rows if name in row], [float(row[name]) for row in rows if name in row]

    figure = Figure(figsize=(6.4, 3.8), dpi=130)
    axes = figure.subplots(gridspec_kw={"left": 0.125, "right": 0.97, "bottom": 0.13, "top": 0.92})
    x, mean = series("eval/return_mean")
    std = [float(row.get("eval/return_std", 0)) for row in rows if "eval/return_mean" in row]
    if x:
        axes.plot(x, mean, marker="o", markersize=3, label="evaluation, ± one deviation")
        low, high = ([m + sign * s for m, s in zip(mean, std, strict=True)] for sign in (-1, 1))
        axes.fill_between(x, low, high, alpha=0.2)
        if (training := series("eval/training_levels/return_mean"))[0]:
            axes.plot(*training, marker="o", markersize=3, label="on the training levels")
        if data_return is not None and math.isfinite(data_return):
            axes.axhline(data_return, color="0.4", linestyle="--", label="mean of the data")
    else:
        for name in sorted({name for row in rows for name in row if name.endswith("_loss")}):
            axes.plot(*series(name), marker=".", label=name)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel=x_label, ylabel="return" if x else "loss", xlim=(0, None))
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
    save_figure(figure, folder / "media" / "learning_curve.png")
