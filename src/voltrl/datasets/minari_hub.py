"""This module recognises the id of a Minari dataset."""

import re


def is_minari_id(name: str) -> bool:
    return re.fullmatch(r"([\w-]+/)*[\w-]+-v\d+", name) is not None
