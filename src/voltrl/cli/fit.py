"""One rank's part of `voltrl train`."""

import json
import signal
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.utilities.exceptions import SIGTERMException

from voltrl.callbacks import MetricsCSV
from voltrl.cli.allocator import keep_freed_memory
from voltrl.cli.build import build, build_env, overlay_env, quieten_libraries
from voltrl.cli.compose import Config, Given
from voltrl.cli.devices import build_trainer, join_ranks
from voltrl.cli.inherit import inherit
from voltrl.cli.provenance import record_start
from voltrl.cli.result import draw_curve, show_result, write_result
from voltrl.cli.run_folder import Plan, begin_run, plan_run
from voltrl.core import Algorithm, DataModule, distributed
from voltrl.core.checking import convert
from voltrl.core.checkpoint import read_checkpoint
from voltrl.core.console import format_duration, say
from voltrl.core.loading import load_weights
from voltrl.core.seeding import seed_generators
from voltrl.data.catalog import dataset_env
from voltrl.data.offline import AUTO
from voltrl.errors import Interrupted, require


def fit(config: Config, given: Given) -> None:
    quieten_libraries()
    config = settle(config, given)
    with ExitStack() as cleanup:
        join_ranks(config["trainer"])
        plan = distributed.on_first_rank(lambda: plan_run(config, cleanup))
        if plan.finished:
            say(f"The run in {plan.folder} has finished, at update {plan.updates:,}. A larger budget extends it.")
        else:
            _train(plan, given.command)
        if distributed.rank() == 0:
            _report(plan)
    if distributed.world_size() > 1:
        dist.destroy_process_group()


def settle(config: Config, given: Given) -> Config:
    """The config with its loose values as their types, and the environment that its dataset points to."""
    paths = {key: None if config[key] is None else str(config[key]) for key in ("run_dir", "ckpt_path", "init_from")}
    config = inherit({**config, **paths, "seed": convert("seed", config["seed"], int)}, given)
    config["env_steps"] = convert("env_steps", config["env_steps"], int | None)
    config["trainer"]["max_steps"] = convert("trainer.max_steps", config["trainer"]["max_steps"], int)
    env = config["env"]
    online = "env_steps" in config["data"]
    if "dataset" in config["data"] and not (online and config["data"]["dataset"] is None):
        dataset = config["data"]["dataset"] = convert("data.dataset", config["data"]["dataset"], str | list[str])
        if env["id"] == AUTO.id or ("data.dataset" in given and not {"env", "env.id"} & given):
            found = dataset_env(dataset, default=build_env(env))
            if env["id"] not in (AUTO.id, found and found.id):  # the recipe's other settings were for another task
                env = {key: value for key, value in env.items() if any(k.startswith(f"env.{key}") for k in given)}
            config["env"] = env = overlay_env(found.to_dict() if found else None, env)
    require(env["id"] != AUTO.id, "The environment is not known. Set env.id, or env.id=null to skip evaluation.")
    if (chosen := build_env(env)) and chosen.tasks is not None:  # the run must not depend on a file that may change
        config["env"] = {**env, "tasks": chosen.tasks}
    return config


def build_experiment(config: Config) -> tuple[Algorithm, DataModule]:
    data = build("data", config["data"], env=build_env(config["env"]), seed=config["seed"])
    spec = data.spec
    seed_generators(config["seed"], "model")
    return build("model", config["model"], spec=spec), data


def _train(plan: Plan, command: str) -> None:
    config = plan.config
    nodes = {name: node for name, node in (config["callbacks"] or {}).items() if node}
    require("checkpoints" in nodes, "A run needs callbacks.checkpoints: its result comes from its last checkpoint.")
    callbacks = [build(f"callbacks.{name}", node, config=config) for name, node in nodes.items()]
    model, data = build_experiment(config)
    if plan.checkpoint is not None:
        say(f"Resuming {plan.checkpoint} after update {plan.updates:,}.")
    elif config["init_from"] is not None:
        load_weights(model, config["init_from"])
    if config["compile"]:
        torch.compiler.reset()  # the graphs of a sweep's earlier jobs
        model.enable_compile("inductor" if config["compile"] is True else str(config["compile"]))
    for change in plan.changes:
        say(f"Changed: {change}")
    keep_freed_memory()
    trainer = build_trainer(
        config["trainer"],
        default_root_dir=plan.folder,
        logger=MetricsCSV(plan.folder, plan.updates),
        callbacks=[_Begin(plan, command), *callbacks],
        enable_progress_bar="progress" in nodes,
    )
    try:
        trainer.fit(model, data, ckpt_path=plan.checkpoint, weights_only=True)
    except SIGTERMException:  # before our handler was in place; Lightning would exit with status 0
        raise Interrupted(signal.SIGTERM) from None
    except Interrupted:
        say(f"To continue, run the same command with run_dir={plan.folder}")
        raise
    finally:
        _finish_wandb(trainer)


class _Begin(pl.Callback):
    """Writes to the folder and opens the extra logger only when training starts, so a refused run leaves no trace."""

    def __init__(self, plan: Plan, command: str) -> None:
        self.plan, self.command = plan, command

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        distributed.on_first_rank(lambda: self._begin(trainer))

    def _begin(self, trainer: pl.Trainer) -> None:
        config = self.plan.config
        if config["logger"]:
            place: dict[str, Any] = {"save_dir": config["run_dir"], "id": config["run_id"]}
            logger = build("logger", config["logger"], **place, resume_after=self.plan.updates)
            logger.log_hyperparams(config)
            trainer.loggers = [*trainer.loggers, logger]
        begin_run(self.plan)
        record_start(self.plan.folder, self.command, self.plan.updates)


def _finish_wandb(trainer: pl.Trainer) -> None:
    """Lightning leaves a wandb run open, and the next job of a sweep would log into it."""
    for logger in trainer.loggers:
        if isinstance(logger, pl.loggers.WandbLogger):
            logger.experiment.finish()


def _report(plan: Plan) -> None:
    """All of this comes from the folder, so a run that was killed after its last update still gets its result."""
    path = plan.folder / "result.json"
    if not path.exists():
        checkpoint = read_checkpoint(plan.checkpoint if plan.finished else plan.folder / "checkpoints" / "last.ckpt")  # type: ignore[arg-type]
        env, run = build_env(plan.config["env"]), checkpoint["run"]
        title = f"{plan.config['experiment']}{f' on {env.id}' if env else ''}, seed {run['seed']}"
        draw_curve(plan.folder, title, run["data_return"])
        write_result(plan.folder, checkpoint, env, checkpoint["callbacks"].get("Evaluation", {}).get("latest", {}))
    result = json.loads(path.read_text(encoding="utf-8"))
    show_result(result)
    say(f"{'Time':<12}{format_duration(result['wall_seconds'])}")
    say(f"{'Curve':<12}{plan.folder / 'media' / 'learning_curve.png'}")
