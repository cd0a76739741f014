"""Carry a recording into the Python processes that a program starts. Forks are followed by `session`."""

from __future__ import annotations

import os
from collections.abc import Mapping

from .options import VARIABLE, Options

_SITE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "boot", "site")


def child_environment(options: Options, environment: Mapping[str, str]) -> dict[str, str]:
    """`environment`, changed so that every Python started in it joins the recording."""
    return {
        **environment,
        VARIABLE: options.dumps(),
        "PYTHONPATH": os.pathsep.join([_SITE, *_search_path(environment)]),
    }


def plain_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """The reverse of `child_environment`."""
    plain = {key: value for key, value in environment.items() if key not in (VARIABLE, "PYTHONPATH")}
    if path := _search_path(environment):
        plain["PYTHONPATH"] = os.pathsep.join(path)
    return plain


def _search_path(environment: Mapping[str, str]) -> list[str]:
    path = environment.get("PYTHONPATH")
    return [entry for entry in path.split(os.pathsep) if entry != _SITE] if path else []


def set_environment(environment: Mapping[str, str]) -> None:
    for key in (VARIABLE, "PYTHONPATH"):
        if key in environment:
            os.environ[key] = environment[key]
        else:
            os.environ.pop(key, None)
