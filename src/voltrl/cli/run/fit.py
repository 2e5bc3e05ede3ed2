"""One rank's part of `voltrl train`."""

import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pytorch_lightning as pl
import torch.distributed as dist
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from voltrl.callbacks import MetricsCSV
from voltrl.callbacks.loggers import explaining_wandb, finish_wandb
from voltrl.checkpoint.format import PathLike, as_checkpoint, read_checkpoint, read_content
from voltrl.checkpoint.networks import building_for
from voltrl.cli.config.build import build, build_env, quieten_libraries
from voltrl.cli.config.compose import Config, Job
from voltrl.cli.run.allocator import keep_freed_memory
from voltrl.cli.run.devices import build_trainer, join_ranks, matmul_precision, require_one_command, time_allowed
from voltrl.cli.run.folder import find_run
from voltrl.cli.run.outputs import draw_curve, show_result, write_result
from voltrl.cli.run.plan import Plan, begin_run, plan_run, repair_folder, with_types
from voltrl.cli.run.provenance import record_start
from voltrl.cli.run.run_files import stored_result
from voltrl.cli.run.states import cause_of, note_state, noted_state
from voltrl.core import Algorithm, DataModule, Spec
from voltrl.core.seeding import seed_generators
from voltrl.data import OfflineDataModule
from voltrl.envs.factory import env_for_spec
from voltrl.errors import Interrupted, OutOfTime, UserError, require
from voltrl.loading import load_weights
from voltrl.system import distributed
from voltrl.system.arguments import convert
from voltrl.system.console import format_duration, say
from voltrl.system.files import set_aside
from voltrl.system.memory import weights_within_memory
from voltrl.system.variables import concealed


def fit(config: Config, job: Job) -> None:
    quieten_libraries()
    config, deadline = with_types(config), time.monotonic() + time_allowed(config["trainer"])
    with ExitStack() as cleanup:
        join_ranks(config["trainer"])
        require_one_command(job.settings)
        found = distributed.on_first_rank(lambda: find_run(config, job, cleanup))
        plan = plan_run(config, job, found)
        for note in plan.notes:
            say(note)
        with suppress(OutOfTime):  # that is no failure, and there is no result yet
            if plan.finished:
                say(f"The run in {found.folder} has finished, at update {found.updates:,}. A larger budget extends it.")
                distributed.on_first_rank(lambda: repair_folder(found))
            else:
                with matmul_precision(plan.config["matmul_precision"], is_typed="matmul_precision" in job.typed):
                    _train(plan, job, deadline)
            if distributed.rank() == 0:
                _report(plan)
    if distributed.world_size() > 1:
        dist.destroy_process_group()


def build_experiment(
    config: Config, copies_of_weights: int = 1, header: dict[str, Any] | None = None
) -> tuple[Algorithm, DataModule]:
    """`header` is that of the checkpoint whose weights the model is about to get."""
    env = build_env(config["env"])
    if env is not None and header is not None:
        env = env_for_spec(env, Spec.from_dict(header["spec"]))
    data = build("data", config["data"], env=env, seed=config["seed"])
    if env is None and header is not None and isinstance(data, OfflineDataModule):  # weights keep their spaces
        data.read_for(Spec.from_dict(header["spec"]))
    spec = data.spec
    seed_generators(config["seed"], "model")
    with weights_within_memory(config["model"], copies_of_weights), building_for(header):
        model = build("model", config["model"], spec=spec)
    model.optimizer_settings = convert("optimizers", config["optimizers"] or {}, dict[str, Any])
    return model, data


def _train(plan: Plan, job: Job, deadline: float) -> None:
    config, found = plan.config, plan.found
    nodes = {name: node for name, node in (config["callbacks"] or {}).items() if node}
    require(
        "checkpoints" in nodes,
        "A run needs callbacks.checkpoints, because its result comes from its last checkpoint. Leave it switched on.",
    )
    callbacks = [build(f"callbacks.{name}", node, config=config) for name, node in nodes.items()]
    saver = callbacks[list(nodes).index("checkpoints")]
    saver.deadline, saver.identity = deadline, plan.identity
    trainer = build_trainer(
        config["trainer"],
        default_root_dir=found.folder,
        logger=MetricsCSV(found.folder, found.updates),
        callbacks=[begin := _Begin(plan, job.command), *callbacks],
        enable_progress_bar="progress" in nodes,
    )
    on_cpu = trainer.strategy.root_device.type == "cpu"  # each weight has a gradient and two moments in Adam
    header = found.header or _header_of(config["init_from"])
    model, data = build_experiment(config, trainer.num_devices * (4 if on_cpu else 1), header)
    if found.checkpoint is not None:
        if header is not None and (data.env is None or model.spec_from(header) == model.spec):
            model.take_spaces_from(header)
        say(f"Resuming {found.checkpoint} after update {found.updates:,}, on its stored settings.")
    elif config["init_from"] is not None:
        load_weights(model, config["init_from"])
    if config["compile"]:
        model.enable_compile("inductor" if config["compile"] is True else str(config["compile"]))
    for change in plan.changes:
        say(f"Changed: {change}")
    keep_freed_memory()
    trainer.ckpt_path = found.checkpoint  # unlike `fit`'s argument, this shows in `prepare_data` and `setup`
    exit_code = 1
    try:
        with begin.noting_the_end():
            trainer.fit(model, data, weights_only=True)
        exit_code = 0
    except SIGTERMException:  # before our handler was in place; Lightning would exit with status 0
        raise Interrupted(signal.SIGTERM) from None
    except (Interrupted, OutOfTime) as stop:
        exit_code = int(stop.code or 0)
        where = "." if job.folder else f" with {shlex.quote(f'run_dir={found.folder}')}"  # a sweep finds its jobs
        say(f"To continue, run the same command{where}")
        raise
    except (MisconfigurationException, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not str(error).startswith("Early stopping conditioned on metric"):
            raise
        raise UserError(f"Lightning refuses a setting: {error}") from None
    finally:
        finish_wandb(trainer.loggers, exit_code)


def _header_of(path: PathLike | None) -> dict[str, Any] | None:
    """Return None unless this is a checkpoint of ours."""
    content = None if path is None else read_content(path)
    return as_checkpoint(content, path or "")["voltrl"] if isinstance(content, dict) and "voltrl" in content else None


class _Begin(pl.Callback):
    """Opens the user's logger and writes to the folder only after the checks, so that a refused run leaves no trace."""

    def __init__(self, plan: Plan, command: str) -> None:
        self.plan, self.command, self.has_begun = plan, command, False

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """The user's logger comes first, which makes it `trainer.logger`. Only its first rank writes."""
        config = self.plan.config
        if config["logger"]:
            place: dict[str, Any] = {"save_dir": config["run_dir"], "id": config["run_id"]}
            with explaining_wandb():
                logger = build("logger", config["logger"], **place, resume_after=self.plan.found.updates)
            distributed.on_first_rank(lambda: explaining_wandb()(logger.log_hyperparams)(concealed(config)))
            trainer.loggers = [logger, *trainer.loggers]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        distributed.on_first_rank(self._begin)
        self.has_begun = True

    def _begin(self) -> None:
        found = self.plan.found
        begin_run(self.plan)
        note_state(found.folder, "running")
        record_start(found.folder, self.command, found.updates)

    @contextmanager
    def noting_the_end(self) -> Iterator[None]:
        """A rank that fails stops the others, and its note is the one to keep."""
        folder = self.plan.found.folder
        try:
            yield
        except BaseException as error:
            if self.has_begun and noted_state(folder)[0] != "failed":
                if isinstance(error, Exception):
                    note_state(folder, "failed", cause_of(error))
                elif distributed.rank() == 0:
                    note_state(folder, "stopped")
            raise


def _report(plan: Plan) -> None:
    """All of this comes from the folder, so a run that was killed after its last update still gets its result."""
    folder, source = plan.found.folder, plan.found.checkpoint
    if not (result := stored_result(folder)):
        if (path := folder / "result.json").exists():
            say(f"{path} is damaged, so it is written again. The old one is kept as {set_aside(path).name}.")
        checkpoint = read_checkpoint(source if plan.finished and source else folder / "checkpoints" / "last.ckpt")
        env, run = build_env(plan.config["env"]), checkpoint["run"]
        title = f"{plan.config['experiment']}{f' on {env.id}' if env else ''}, seed {run['seed']}"
        draw_curve(folder, title, run["data_return"])
        logged, seconds = checkpoint["callbacks"].get("Evaluation", {}), plan.config["baseline_seconds"]
        result = write_result(folder, checkpoint, env, logged.get("latest", {}), logged.get("max_length"), seconds)
        note_state(folder, "finished")
    show_result(result)
    say(f"{'Time':<12}{format_duration(result['wall_seconds'])}")
    say(f"{'Curve':<12}{folder / 'media' / 'learning_curve.png'}")
