"""Train on generated OGBench data, and print the table of docs/ogbench.md.

Each figure is the success of the final weights in 50 episodes that training did not log. In brackets is the
mean length of those episodes, which end at the first success.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from trials import Trial, command_line, measure_rows, parse, print_header, print_row, quoted

TASKS = {"cube": "cube-single-play-singletask-task2-local", "puzzle": "puzzle-3x3-play-singletask-task4-local"}
SAME_NETWORK = (
    *("model.bins=15", "model.heads=2", "model.dropout=0", "model.step_embeddings=1"),
    "model.ignored_inputs=[6,7,8,9,10,11]",
)
SAME_BUDGET = ("trainer.max_steps=40000", "model.lr=3e-3", "data.batch_size=128", "data.eval_every=40000")
ONLINE = ("data.num_envs=16", "data.warmup_steps=16000", "data.updates_per_step=0.15", "data.eval_every=12000")

Result = dict[str, Any]


def evaluation(trial: Trial, name: str, *settings: str, run: str = "run") -> Result:
    checkpoint = trial.folder(run) / "checkpoints" / "last.ckpt"
    return trial.evaluate(name, checkpoint, "episodes=50", *settings)


def method(settings: tuple[str, ...], trial: Trial, dataset: str) -> list[Result]:
    trial.train("run", *settings, f"data.dataset={dataset}")
    return [evaluation(trial, "run")]


def qc(settings: tuple[str, ...], trial: Trial, dataset: str) -> list[Result]:
    """QC's flow only clones the data, so with one candidate the same weights are the control."""
    return [*method(("experiment=qc", *settings), trial, dataset), evaluation(trial, "cloning", "+model.candidates=1")]


def finetuning(trial: Trial) -> list[Result]:
    """The cube's QC run goes on online, and as the control for as many updates offline.

    It already succeeds, so the gain is in the return: the episodes should be at least a fifth shorter.
    """
    offline = ("experiment=qc", f"data.dataset={TASKS['cube']}")
    weights = Trial(trial.root.with_name("cube_qc"), trial.seed).train("run", *offline)
    more = (quoted("init_from", weights), "trainer.max_steps=12000", "model.lr=1e-3")
    trial.train("run", "experiment=fql_finetune", *ONLINE, *more)
    trial.train("offline", *offline, *more)
    return [evaluation(trial, name, run=name) for name in ("run", "offline")]


METHODS: dict[str, Callable[[Trial, str], list[Result]]] = {
    "qc": partial(qc, ()),
    "qc_unchunked": partial(qc, ("model.chunk=1",)),
    "qtransformer": partial(method, ("experiment=qtransformer_ogbench",)),
    "qtransformer_cloning": partial(
        method, ("experiment=qtransformer_bc", *SAME_NETWORK, *SAME_BUDGET, "model.temperature=1")
    ),
}
ROWS: dict[str, Callable[[Trial], list[Result]]] = {
    f"{task}_{name}": partial(METHODS[name], dataset=TASKS[task]) for task in TASKS for name in METHODS
}
ROWS["cube_finetuning"] = finetuning


def shown(result: Result) -> str:
    return f"{result['success']:.0%} ({result['length_mean']:.0f})"


def main() -> None:
    options = parse(command_line(__doc__, "manipulation"), ROWS)

    def measure(name: str, trial: Trial) -> tuple[list[Result], float]:
        return ROWS[name](trial), trial.result("run")["wall_seconds"] / 60

    print_header("Row", "Success of each seed", "Its control", "Minutes")
    for name, seeds in measure_rows(options, measure):
        results, minutes = zip(*seeds, strict=True)
        ours, *control = (", ".join(map(shown, column)) for column in zip(*results, strict=True))
        print_row(f"`{name}`", ours, "".join(control), f"{max(minutes):.0f}")


if __name__ == "__main__":
    main()
