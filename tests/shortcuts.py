"""Half of a tiny run is work that it shares with every other run. The tests do that work once, or leave it out.

A command in a new Python process takes none of these shortcuts.
"""

import functools
import os
import pickle
from dataclasses import replace

import torch
from hydra._internal import config_loader_impl
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import Overrides, create_defaults_list
from hydra._internal.hydra import Hydra
from lightning_fabric.utilities import registry

from voltrl.cli.run import fit, provenance
from voltrl.system import imports, source

merge = ConfigLoaderImpl._compose_config_from_defaults_list
defaults_lists, merged_configs = {}, {}


def take(patch):
    """The `figures` fixture brings the learning curve back."""
    patch.setattr(os, "fsync", lambda _: None)
    patch.setattr(fit, "draw_curve", lambda *_: None)
    patch.setattr(provenance, "_git", functools.cache(provenance._git))
    patch.setattr(source, "files_on_the_way", files_on_the_way)
    patch.setattr(registry, "entry_points", functools.cache(registry.entry_points))
    patch.setattr(Hydra, "get_mode", lambda *_, **__: None)  # it composes the config only to read `hydra.mode`
    patch.setattr(config_loader_impl, "create_defaults_list", list_defaults_once)
    patch.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", merge_once)
    if not torch.cuda.is_available():  # each step of an optimiser looks for the driver again
        patch.setattr(torch.cuda, "_device_count_nvml", int)  # a function in Python would count as a part of the step


@functools.cache
def own_files(name):
    return list(imports.files_on_the_way(name))


def files_on_the_way(name):
    """Tests write and edit a user's modules, but never voltrl's."""
    return own_files(name) if name.startswith("voltrl.") else imports.files_on_the_way(name)


def has_user_configs(repo):
    return any(each.provider not in ("hydra", "main", "schema") for each in repo.get_sources())


def list_defaults_once(repo, config_name, overrides_list, **options):
    """Only the overrides that choose from a group decide which files are read."""
    if has_user_configs(repo):
        return create_defaults_list(repo, config_name, overrides_list, **options)
    values = Overrides(repo, overrides_list).config_overrides
    key = (config_name, *options.items(), *(each.input_line for each in overrides_list if each not in values))
    if key not in defaults_lists:
        defaults_lists[key] = create_defaults_list(repo, config_name, overrides_list, **options)
    return replace(defaults_lists[key], config_overrides=values)


def merge_once(loader, defaults, repo):
    if has_user_configs(repo):
        return merge(loader, defaults, repo)
    key = tuple((default.config_path, default.package) for default in defaults)
    if key not in merged_configs:
        merged_configs[key] = pickle.dumps(merge(loader, defaults, repo))
    return pickle.loads(merged_configs[key])  # this is quicker than `deepcopy`
