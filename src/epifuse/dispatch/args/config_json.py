"""A Config as JSON, because a custom operator can take a string but not an object."""

import dataclasses
import functools
import json
import operator
from typing import Any

from epifuse.plan.config import Config

CONFIG_FIELDS = tuple(field.name for field in dataclasses.fields(Config))


def traceable_config_text(config: Config | None) -> str:
    """The JSON of `config`, written without `json` or a cache so that Dynamo can trace it."""
    names = () if config is None else CONFIG_FIELDS
    return "{" + ", ".join([f'"{name}": {_literal(getattr(config, name))}' for name in names]) + "}"


config_text = functools.lru_cache(maxsize=256)(traceable_config_text)


@functools.lru_cache(maxsize=256)
def config_from_text(text: str) -> Config:
    return Config(**json.loads(text))


def _literal(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        return f'"{value}"'  # a Config allows none that needs escaping
    if isinstance(value, tuple):
        return f"[{_literal(value[0])}, {_literal(value[1])}]"
    return f"{operator.index(value)!r}"  # Dynamo may have made it a symbol
