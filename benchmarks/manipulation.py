"""Train on generated OGBench data, and print the table of docs/ogbench.md.

Each figure is the success of the final weights in 50 episodes that training did not log.
"""

from collections.abc import Callable
from functools import partial

from trials import Trial, command_line, measure_rows, parse, print_header, print_row

TASKS = {"cube": "cube-single-play-singletask-task2-local", "puzzle": "puzzle-3x3-play-singletask-task4-local"}
SAME_NETWORK = ("model.bins=15", "model.width=96", "model.dropout=0", "model.step_embeddings=1", "model.lr=3e-3")
SAME_BUDGET = ("trainer.max_steps=24000", "data.batch_size=256", "data.eval_every=24000")


def success(trial: Trial, name: str, *settings: str) -> float:
    checkpoint = trial.folder("run") / "checkpoints" / "last.ckpt"
    return trial.evaluate(name, checkpoint, "callbacks.evaluation.episodes=50", *settings)["success"]


def method(settings: tuple[str, ...], trial: Trial, dataset: str) -> list[float]:
    trial.train("run", *settings, f"data.dataset={dataset}")
    return [success(trial, "run")]


def qc(settings: tuple[str, ...], trial: Trial, dataset: str) -> list[float]:
    """QC's flow only clones the data, so with one candidate the same weights are the control."""
    return [*method(("experiment=qc", *settings), trial, dataset), success(trial, "cloning", "model.candidates=1")]


METHODS: dict[str, Callable[[Trial, str], list[float]]] = {
    "qc": partial(qc, ()),
    "qc_unchunked": partial(qc, ("model.chunk=1",)),
    "qtransformer": partial(method, ("experiment=qtransformer_ogbench",)),
    "qtransformer_cloning": partial(
        method, ("experiment=qtransformer_bc", *SAME_NETWORK, *SAME_BUDGET, "model.temperature=1")
    ),
}
ROWS = {f"{task}_{name}": partial(METHODS[name], dataset=TASKS[task]) for task in TASKS for name in METHODS}


def main() -> None:
    options = parse(command_line(__doc__, "manipulation"), ROWS)

    def measure(name: str, trial: Trial) -> tuple[list[float], float]:
        return ROWS[name](trial), trial.result("run")["wall_seconds"] / 60

    print_header("Row", "Success of each seed", "With one candidate", "Minutes")
    for name, seeds in measure_rows(options, measure):
        successes, minutes = zip(*seeds, strict=True)
        ours, *control = (", ".join(f"{share:.0%}" for share in column) for column in zip(*successes, strict=True))
        print_row(f"`{name}`", ours, "".join(control), f"{max(minutes):.0f}")


if __name__ == "__main__":
    main()
