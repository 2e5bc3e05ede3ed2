"""This file gives a training command its identity, and refuses to continue a run that had another."""

from dataclasses import replace

import pytorch_lightning as pl

from voltrl.cli.config.build import target_of
from voltrl.cli.config.compose import Config, Given
from voltrl.cli.run.folder import FoundRun
from voltrl.errors import require
from voltrl.identity import Identity
from voltrl.system import trust
from voltrl.system.console import say
from voltrl.system.imports import load_class
from voltrl.system.source import modules_named
from voltrl.system.tree import texts_in
from voltrl.system.variables import REFERENCE, concealed
from voltrl.training.observers import only_observes


def identify(config: Config, given: Given, found: FoundRun) -> Identity:
    """`config` is complete, with what the run has stored, and what its dataset and `init_from` supply."""
    nodes = config["callbacks"] or {}
    callbacks = {f"callbacks.{name}": concealed(node) for name, node in nodes.items() if node and acts(name, node)}
    texts = list(texts_in([callbacks, *(concealed(config[key]) for key in ("model", "data", "env", "optimizers"))]))
    variables = {name for _, text in texts for name in REFERENCE.findall(text)}
    identity = replace(Identity.of(modules_named(texts), sorted(variables), callbacks), settings=given.settings)
    if found.checkpoint is None:
        return identity
    if found.identity is None:
        say(f"{found.checkpoint} has no record of the code that made it, so a change to that code is not noticed.")
    elif changes := identity.changes_since(found.identity):
        listed = "".join(f"\n  {name}" for name in changes[:8])
        if len(changes) > 8:
            listed += f"\n  and {len(changes) - 8} more"
        require(
            given.accept_changes,
            f"These have changed since {found.checkpoint} was saved:{listed}\n"
            "To start a new run, give another run_dir. To go on with this one all the same, add accept_changes=true.",
        )
        say(f"Accepted changes to:{listed}")
    return identity.continuing(found.identity)


def acts(name: str, node: Config) -> bool:
    """Whether this callback may change what a run learns. The node may come from a checkpoint."""
    if isinstance(node, dict) and isinstance(target := node.get("_target_"), str):
        if file := trust.file_of(target):
            load_class(target, pl.Callback, f"{file} names it as callbacks.{name}.")
        trust.require_trusted_arguments(target, node, [text for key, text in texts_in(node) if key != "_target_"])
    kind = target_of(f"callbacks.{name}", node)
    return not (isinstance(kind, type) and only_observes(kind))
