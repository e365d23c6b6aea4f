"""The guard: a C library in front of the CUDA driver that refuses memory beyond the cap.

This package puts the library in front of the driver and tells it the limits; `src/` is the library.
It is on the start-up path of capped programs, so it starts no process and imports little.
"""

import os
from collections.abc import Mapping, MutableMapping

from gpu_share._sizes import Limit

from . import _folder, _library, _variables
from ._types import Config, State, Unavailable

__all__ = ["Config", "State", "Unavailable", "environment", "load", "start_job", "state"]


def load(config: Config) -> None:
    """Guard this process and the programs it starts. Call it again to change the limits.

    Starts no CUDA. Raises Unavailable if it cannot; when only this process is too late, because the
    real driver is already loaded, the programs it starts are guarded all the same.
    """
    folder = _folder.prepare(os.environ)
    os.environ.update(_variables.additions(config, folder, os.environ))
    _library.load(folder)


def environment(config: Config, environ: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environ` under which a program in any language is guarded. Loads nothing here."""
    return {**environ, **_variables.additions(config, _folder.prepare(environ), environ)}


def start_job(limit: Limit, environ: MutableMapping[str, str]) -> None:
    """Make all processes that inherit `environ` share `limit`. Call it before `load` or `environment`.

    Inside another job both limits hold, and repeating that job's limit changes nothing.
    """
    jobs = _variables.jobs(environ)
    if jobs and jobs[-1].limit == _variables.spell_limit(limit):
        return
    if len(jobs) >= _variables.MOST_JOBS:
        raise Unavailable(f"job limits are nested more than {_variables.MOST_JOBS} deep; remove one")
    path = _folder.new_job(environ, own=[job.path for job in jobs + _variables.jobs(os.environ)])
    _variables.add_job(environ, limit, path)


def state(device: int) -> State | None:
    """The guard's figures for a visible GPU, or None if it is not loaded or CUDA has not started."""
    return _library.state(device)
