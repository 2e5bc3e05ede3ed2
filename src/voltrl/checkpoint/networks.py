"""A checkpoint holds the weights of its pretrained networks, so a model that is built for one downloads nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

stored_networks: ContextVar[Mapping[str, Any] | None] = ContextVar("stored_networks", default=None)
"""While a model is built for a checkpoint, this has what it takes to build each text encoder, by the encoder's name."""


@contextmanager
def building_for(header: Mapping[str, Any] | None) -> Iterator[None]:
    """A model that is built in this block will get the weights of the checkpoint that has this header."""
    token = stored_networks.set(None if header is None else header.get("networks") or {})
    try:
        yield
    finally:
        stored_networks.reset(token)
