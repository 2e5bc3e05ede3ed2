"""Train on generated OGBench data, and print the table of docs/ogbench.md.

Each figure is the success of the final weights in 50 episodes that training did not log.
"""

from collections.abc import Callable
from functools import partial

from trials import Trial, command_line, measure_rows, parse, print_header, print_row, quoted

TASKS = {"cube": "cube-single-play-singletask-task2-local", "puzzle": "puzzle-3x3-play-singletask-task4-local"}
SAME_NETWORK = (
    *("model.bins=15", "model.heads=2", "model.dropout=0", "model.step_embeddings=1"),
    "model.ignored_inputs=[6,7,8,9,10,11]",
)
SAME_BUDGET = ("trainer.max_steps=40000", "model.lr=3e-3", "data.batch_size=128", "data.eval_every=40000")


def success(trial: Trial, name: str, *settings: str, run: str = "run") -> float:
    checkpoint = trial.folder(run) / "checkpoints" / "last.ckpt"
    return trial.evaluate(name, checkpoint, "episodes=50", *settings)["success"]


def method(settings: tuple[str, ...], trial: Trial, dataset: str) -> list[float]:
    trial.train("run", *settings, f"data.dataset={dataset}")
    return [success(trial, "run")]


def qc(settings: tuple[str, ...], trial: Trial, dataset: str) -> list[float]:
    """QC's flow only clones the data, so with one candidate the same weights are the control."""
    return [*method(("experiment=qc", *settings), trial, dataset), success(trial, "cloning", "+model.candidates=1")]


def finetuning(task: str, name: str, recipe: str, online: tuple[str, ...], trial: Trial) -> list[float]:
    """A row's run goes on online, and as the control for as many updates offline."""
    offline = (recipe, f"data.dataset={TASKS[task]}")
    weights = Trial(trial.root.with_name(f"{task}_{name}"), trial.seed).train("run", *offline)
    more = (quoted("init_from", weights), "trainer.max_steps=5000", "model.lr=1e-3", "data.eval_every=5000")
    trial.train("run", *online, *more)
    trial.train("offline", *offline, *more)
    return [success(trial, "run"), success(trial, "offline", run="offline")]


METHODS: dict[str, Callable[[Trial, str], list[float]]] = {
    "qc": partial(qc, ()),
    "qc_unchunked": partial(qc, ("model.chunk=1",)),
    "qtransformer": partial(method, ("experiment=qtransformer_ogbench",)),
    "qtransformer_cloning": partial(
        method, ("experiment=qtransformer_bc", *SAME_NETWORK, *SAME_BUDGET, "model.temperature=1")
    ),
}
ROWS: dict[str, Callable[[Trial], list[float]]] = {
    f"{task}_{name}": partial(METHODS[name], dataset=TASKS[task]) for task in TASKS for name in METHODS
}
ROWS["cube_finetuning"] = partial(
    finetuning, "cube", "qtransformer", "experiment=qtransformer_ogbench", ("experiment=qtransformer_finetune",)
)
ROWS["puzzle_finetuning"] = partial(
    finetuning,
    "puzzle",
    "qc",
    "experiment=qc",
    ("experiment=fql_finetune", "env_steps=60000", "data.updates_per_step=0.1"),
)


def main() -> None:
    options = parse(command_line(__doc__, "manipulation"), ROWS)

    def measure(name: str, trial: Trial) -> tuple[list[float], float]:
        return ROWS[name](trial), trial.result("run")["wall_seconds"] / 60

    print_header("Row", "Success of each seed", "Its control", "Minutes")
    for name, seeds in measure_rows(options, measure):
        successes, minutes = zip(*seeds, strict=True)
        ours, *control = (", ".join(f"{share:.0%}" for share in column) for column in zip(*successes, strict=True))
        print_row(f"`{name}`", ours, "".join(control), f"{max(minutes):.0f}")


if __name__ == "__main__":
    main()
