"""`voltrl new` writes a project that has its own copy of one algorithm, and depends on voltrl for the rest."""

import json
import keyword
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from string import Template

from voltrl.cli.config.source import CONFIGS
from voltrl.cli.project.copies import Copies, settings_in
from voltrl.errors import UserError, require
from voltrl.paths import user_path
from voltrl.system.console import say
from voltrl.system.files import write_file

HELP = """voltrl new FOLDER from=ALGORITHM [source=URL]

  FOLDER    A new or empty folder. Its name becomes that of the project's package.
  from      The algorithm to copy, or one of its experiments, such as tdmpc2.
  source    Where pip finds voltrl: a wheel, a clone or a git+ URL. By default, where this voltrl was installed from."""

_TEMPLATE = Path(__file__).parents[1] / "project" / "template"
_EXTRAS = ("dmc", "procgen", "atari", "ogbench", "envpool")
"""An environment whose id starts with one of these needs the extra of that name."""
_TAKEN = ("train", "eval", "src", "configs", "data", "notebooks", "tests", "runs", "voltrl")


def run(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & {*arguments}:
        return say(HELP)
    settings = dict(word.split("=", 1) for word in arguments if word.startswith(("from=", "source=")))
    folders = [word for word in arguments if not word.startswith(("from=", "source="))]
    is_clear = len(folders) == 1 and "from" in settings and not folders[0].startswith("-")
    require(is_clear, f"Name one folder and an algorithm, as in: voltrl new my_lab from=tdmpc2\n\n{HELP}")
    folder, experiment = user_path(folders[0]), settings["from"]
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} is not an empty folder, and a new project writes over nothing. Give another.",
    )
    copies = Copies(experiment, _package_name(folder))
    for place, text in (copies.files() | _own_files(copies, experiment, _source(settings.get("source")))).items():
        write_file(folder / place, text.encode())
    say(f"Made {folder}, with a copy of {copies.package} in {folder / 'src' / copies.name / copies.package}. Next:")
    say(f"  cd {shlex.quote(str(folder))}\n  pip install -e '.[dev]'")
    say(f"  python src/train.py experiment={experiment}\n  pytest")


def _package_name(folder: Path) -> str:
    name = re.sub(r"[-. ]", "_", folder.resolve().name)
    require(
        re.fullmatch(r"[A-Za-z](\w*[A-Za-z0-9])?", name, re.ASCII) and not keyword.iskeyword(name),
        f"The folder gives the project's package its name, and Python cannot import one named {name}.\n"
        "Start with a letter, and use only English letters, digits, - and _.",
    )
    is_taken = name in _TAKEN or name in sys.stdlib_module_names or ((spec := find_spec(name)) and spec.has_location)
    require(not is_taken, f"There is a module named {name} already, which the project would hide. Give another name.")
    return name


def _source(given: str | None) -> str:
    """voltrl is not on PyPI, where anyone could take its name. The installer has noted where it came from (PEP 610)."""
    if given:
        if re.match(r"[\w+]+://\S+$", given):
            return given
        require(user_path(given).exists(), f"source={given} is neither a URL nor a path that exists.")
        return user_path(given).resolve().as_uri()
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = json.loads(metadata.distribution("voltrl").read_text("direct_url.json") or "{}")
        url, commit = origin["url"], origin.get("vcs_info")
        url = f"{commit['vcs']}+{url}@{commit['commit_id']}" if commit else url
        return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url
    raise UserError(
        "A project must say where to get voltrl, and this install does not record where it came from.\n"
        "Add source=WHEEL, source=CLONE or source=git+URL."
    )


def _own_files(copies: Copies, experiment: str, source: str) -> dict[str, str]:
    is_a_method = (CONFIGS / "model" / f"{experiment}.yaml").exists()
    trained = sorted({copies.package, experiment if is_a_method else copies.package})
    extras = ",".join(sorted({*filter(None, map(_extra_of, (experiment, *trained)))}))
    values = {
        "name": copies.name,
        "package": copies.package,
        "experiment": experiment,
        "requirement": json.dumps(f"voltrl{f'[{extras}]' if extras else ''} @ {source}"),
        "overrides": json.dumps({recipe: ["env.id=Pendulum-v1"] for recipe in trained if _extra_of(recipe)}),
        "untrained": json.dumps([recipe for recipe in copies.recipes if recipe not in trained]),
    }
    templates = {path.relative_to(_TEMPLATE).with_suffix(""): path for path in sorted(_TEMPLATE.rglob("*.in"))}
    files = {place.as_posix(): path.read_text(encoding="utf-8") for place, path in templates.items()}
    files[f"src/{copies.name}/__init__.py"] = '"""This project\'s own code."""\n'
    return {place: Template(text).substitute(values) for place, text in files.items()}


def _extra_of(recipe: str) -> str | None:
    suite = str((settings_in(recipe).get("env") or {}).get("id")).partition("/")[0]
    return suite if suite in _EXTRAS else None
