"""Half of a tiny run is work that it shares with every other run. The tests do that work once, or leave it out.

A command in a new Python process takes none of these shortcuts.
"""

import copy
import functools
import os
import pickle
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata
from unittest import mock

import torch
from hydra._internal import config_loader_impl
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import Overrides, create_defaults_list
from hydra._internal.hydra import Hydra
from hydra.core.override_parser import overrides_parser
from hydra.utils import instantiate
from lightning_fabric.utilities import registry
from matplotlib.figure import Figure
from omegaconf.base import Metadata

from voltrl import identity
from voltrl.cli.config import build, compose
from voltrl.cli.run import fit, job_server, outputs, provenance
from voltrl.system import imports, source

UNCHANGING = ("voltrl.", "support.", "toy_envs")
"""Tests write and edit a user's modules, but never these."""

merge, parse = ConfigLoaderImpl._compose_config_from_defaults_list, overrides_parser.OverridesParser.parse_rule
draw = Figure.draw
defaults_lists, merged_configs, parsed, targets = {}, {}, {}, {}


def take(patch):
    patch.setattr(os, "fsync", lambda _: None)
    patch.setattr(fit, "draw_curve", lambda *_: None)
    patch.setattr(Figure, "draw", lambda *_: None)
    patch.setattr(job_server, "CAN_FORK", False)  # the jobs of a sweep then start from `warm_start` too
    patch.setattr(provenance, "_git", functools.cache(provenance._git))
    patch.setattr(source, "files_on_the_way", files_on_the_way)
    patch.setattr(compose, "files_on_the_way", files_on_the_way)
    patch.setattr(identity, "source_of", source_of)
    patch.setattr(provenance, "source_of", source_of)
    patch.setattr(imports, "is_library", functools.cache(imports.is_library))
    patch.setattr(metadata, "version", functools.cache(metadata.version))
    patch.setattr(build, "instantiate", find_target_once)
    patch.setattr(registry, "entry_points", functools.cache(registry.entry_points))
    patch.setattr(Hydra, "get_mode", lambda *_, **__: None)  # it composes the config only to read `hydra.mode`
    patch.setattr(config_loader_impl, "create_defaults_list", list_defaults_once)
    patch.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", merge_once)
    patch.setattr(overrides_parser, "create_functions", functools.cache(overrides_parser.create_functions))
    patch.setattr(overrides_parser.OverridesParser, "parse_rule", parse_once)
    patch.setattr(Metadata, "__deepcopy__", copy_metadata, raising=False)
    if not torch.cuda.is_available():  # each step of an optimiser looks for the driver again
        patch.setattr(torch.cuda, "_device_count_nvml", int)  # a function in Python would count as a part of the step


@contextmanager
def figures():
    """Bring back the learning curve, and the content of every other figure, which is otherwise blank."""
    with mock.patch.object(fit, "draw_curve", outputs.draw_curve), mock.patch.object(Figure, "draw", draw):
        yield


@functools.cache
def own_files(name):
    return list(imports.files_on_the_way(name))


def files_on_the_way(name):
    return own_files(name) if name.startswith(UNCHANGING) else imports.files_on_the_way(name)


own_source = functools.cache(source.source_of)


def source_of(modules):
    own = tuple(name for name in modules if name.startswith(UNCHANGING))
    return dict(sorted((own_source(own) | source.source_of({*modules} - {*own})).items()))


def once(results, key, work):
    if key not in results:
        results[key] = work()
    return results[key]


def find_target_once(node, **options):
    work = functools.partial(instantiate, node, **options)
    is_a_lookup = options == {"_partial_": True} and str(node["_target_"]).startswith(UNCHANGING)
    return once(targets, repr(node), work) if is_a_lookup else work()


def parse_once(parser, text, rule):
    return copy.deepcopy(once(parsed, (text, rule), lambda: parse(parser, text, rule)))


def copy_metadata(original, memo):
    """Hydra copies each node of a config several times. Only these two parts of a node's metadata are mutable."""
    copied, cache = object.__new__(type(original)), original.resolver_cache
    cache = copy.deepcopy(cache, memo) if cache else cache.copy()
    vars(copied).update(vars(original), flags=original.flags.copy(), resolver_cache=cache)
    return copied


def has_user_configs(repo):
    return any(each.provider not in ("hydra", "main", "schema") for each in repo.get_sources())


def list_defaults_once(repo, config_name, overrides_list, **options):
    """Only the overrides that choose from a group decide which files are read."""
    if has_user_configs(repo):
        return create_defaults_list(repo, config_name, overrides_list, **options)
    values = Overrides(repo, overrides_list).config_overrides
    key = (config_name, *options.items(), *(each.input_line for each in overrides_list if each not in values))
    found = once(defaults_lists, key, lambda: create_defaults_list(repo, config_name, overrides_list, **options))
    return replace(found, config_overrides=values)


def merge_once(loader, defaults, repo):
    if has_user_configs(repo):
        return merge(loader, defaults, repo)
    key = tuple((default.config_path, default.package) for default in defaults)
    return pickle.loads(once(merged_configs, key, lambda: pickle.dumps(merge(loader, defaults, repo))))
