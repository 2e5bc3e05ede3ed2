"""Text that comes from `${oc.env:NAME}` may be a secret, so files and loggers get that reference in its place."""

import copy
import hashlib
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from voltrl.errors import UserError
from voltrl.system import trust
from voltrl.system.tree import texts_in

T = TypeVar("T")

REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")

References = dict[tuple[str, str], str]
"""What to store for a text, by the last part of its key and the text."""

_references: References = {}


def begin_command(references: References) -> None:
    _references.clear()
    _references.update(references)


def concealed(content: T) -> T:
    """Return `content` as it may be stored. `from_file` undoes this for this user, while no text in it has changed."""
    if not _references:
        return content
    stored = _with_texts(content, lambda key, text: _references.get((key, text), text))
    if stored is not content:
        trust.remember(_fingerprint(stored))
    return stored


def from_file(content: T, file: object) -> T:
    """Return what a checkpoint or a dataset holds, and note that its texts are not the user's.

    Variables are filled in only if this user wrote the file, because another's could send them anywhere.
    """

    def reveal(key: str, reference: str) -> str:
        text = REFERENCE.sub(lambda found: os.environ.get(found[1], found[0]), reference)
        if text == reference:
            return reference
        _references[key, text] = reference
        return text

    has_references = any(REFERENCE.search(text) for _, text in texts_in(content))
    if has_references and trust.is_trusted(_fingerprint(content)):
        content = _with_texts(content, reveal)
    trust.received(content, file)
    return content


def require_revealed(content: Any) -> None:
    """Refuse to pass on a reference from a file as if it were the value."""
    for key, text in texts_in(content):
        if (found := REFERENCE.search(text)) and (file := trust.file_of(text)):
            raise UserError(
                f"{file} takes {key} from the environment variable {found[1]}.\n"
                "Set that variable, and add trust=true if the file is not your own. Or type the setting anew."
            )


def concealed_in(message: str) -> str:
    """Return a message without the secrets, since wandb uploads what a run prints. Short values are common words."""
    for (_, text), reference in _references.items():
        if len(text) >= 8:
            message = message.replace(text, reference)
    return message


def digest_of(name: str) -> str:
    """Four digits show that a variable's value has changed, and are too few to find the value from."""
    return hashlib.scrypt(os.environ.get(name, "").encode(), salt=name.encode(), n=2**12, r=8, p=1, dklen=2).hex()


def _fingerprint(content: Any) -> list[tuple[str, str]]:
    return sorted(set(texts_in(content)))


def _with_texts(node: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """Copy only the containers in which a text changes. The others keep their identity and their attributes."""
    if isinstance(node, str):
        return change(key, node)
    if isinstance(node, dict):
        parts = {name: _with_texts(part, change, str(name)) for name, part in node.items()}
        if any(parts[name] is not part for name, part in node.items()):
            node = copy.copy(node)
            node.update(parts)
    elif type(node) in (list, tuple):
        items = [_with_texts(item, change, key) for item in node]
        if any(new is not old for new, old in zip(items, node, strict=True)):
            node = type(node)(items)
    return node
