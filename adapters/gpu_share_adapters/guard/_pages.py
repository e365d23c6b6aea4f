"""Control pages with the guard in them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_share import _page
from gpu_share._page import Limits, Page

from ._files import Files
from ._types import Unavailable


def inside(around: Sequence[Page], limits: Limits) -> Limits:
    """`limits` for a page under others, whose jobs and cards go on holding. The outermost is always a job's."""
    within = tuple(page.folder for page in around if page.limits.is_job)
    if limits.is_job and len(within) >= _page.MOST_JOBS:
        raise Unavailable(f"jobs are nested more than {_page.MOST_JOBS} deep; remove one")
    placed = around[0].limits if around and not limits.cards else limits
    return replace(
        limits, is_job=limits.is_job or not within, within=within, cards=placed.cards, names=placed.names
    )


def create(limits: Limits, files: Files | None, environ: Mapping[str, str], job_id: str = "") -> Page:
    """A new page, with the guard if `files` are given. Raises Unavailable."""
    try:
        return _page.create(limits, *(files or ({}, {})), environ, job_id)
    except OSError as error:
        raise Unavailable(
            f"the job's temporary folder cannot be written ({error}); free some space, or set TMPDIR to a "
            "folder that has some"
        ) from error
