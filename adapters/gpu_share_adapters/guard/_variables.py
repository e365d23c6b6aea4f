"""The environment variables that carry the limits to the library, which reads them in src/config.c.

_GPU_SHARE_GUARD=v1;limit=*:2147483648,1:x0.25;overhead=629145600;unified=1;retain=x0.5
_GPU_SHARE_JOBS=*:6442450944@/tmp/gpu-share-guard-1000/job-5f1c;...      outermost first
"""

import os
from collections.abc import Mapping, MutableMapping
from typing import NamedTuple

from gpu_share._sizes import Amount, Limit

from . import _folder
from ._types import Config

CONFIG = "_GPU_SHARE_GUARD"
JOBS = "_GPU_SHARE_JOBS"
MOST_JOBS = 8  # as in src/config.h


class Job(NamedTuple):
    """A job's limit as the library reads it, and the beginning of its files' paths."""

    limit: str
    path: str


def additions(config: Config, folder: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that put the guard in `folder` in front of the driver."""
    search = environ.get("LD_LIBRARY_PATH")
    rest = [entry for entry in search.split(os.pathsep) if not _folder.is_ours(entry)] if search else []
    return {CONFIG: _spell_config(config), "LD_LIBRARY_PATH": os.pathsep.join([folder, *rest])}


def jobs(environ: Mapping[str, str]) -> list[Job]:
    """The jobs that a process with this environment belongs to, outermost first."""
    return [Job(*entry.split("@", 1)) for entry in environ.get(JOBS, "").split(";") if "@" in entry]


def add_job(environ: MutableMapping[str, str], limit: Limit, path: str) -> None:
    """Make a new innermost job."""
    environ[JOBS] = ";".join("@".join(job) for job in [*jobs(environ), Job(spell_limit(limit), path)])


def spell_limit(limit: Limit) -> str:
    """A limit as the library reads it."""
    return ",".join(f"{key or '*'}:{_spell_amount(amount)}" for key, amount in limit.entries)


def _spell_amount(amount: Amount) -> str:
    return str(amount.bytes) if amount.bytes is not None else f"x{amount.ratio!r}"


def _spell_config(config: Config) -> str:
    fields = ["v1", *(f"limit={spell_limit(limit)}" for limit in config.limits)]
    if config.overhead is not None:
        fields.append(f"overhead={config.overhead}")
    if config.unified_memory:
        fields.append("unified=1")
    if config.pool_retain is not None:
        fields.append(f"retain={_spell_amount(config.pool_retain)}")
    return ";".join(fields)
