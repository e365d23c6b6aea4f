"""The supervisor of a job that has no launcher, or whose processes outlive it. It ends with the last of them."""

import contextlib
import json
import os
import select
import time
from collections.abc import Sequence

from gpu_share._history.spool import OpenRecord
from gpu_share._job import refusal
from gpu_share._job.supervise import Supervisor
from gpu_share._job.watch import Watch
from gpu_share._ledger import Reservation
from gpu_share._log import log
from gpu_share._os import detached, proc
from gpu_share._os.tree import Tree
from gpu_share._page import Page

_PASSED = ("strict", "witnesses", "expects_guard", "spares_root", "root", "host_job", "names_refusal")
# An idle job's members are read again only this often, unless the one that we wait for ends.
_IDLE_REFRESH_SECONDS = 10.0


def start(watch: Watch, survivors: Sequence[str] = ()) -> None:
    """Hand `watch` on. For `survivors`, which may have closed their descriptors, the helper holds the reservation."""
    if not watch.root:
        return
    held = watch.reservation.descriptors if watch.reservation and survivors else ()
    pages = [watch.page.descriptor] if watch.page and survivors else []
    history = [watch.record.descriptor] if watch.record and _is_open(watch.record) else []
    order = {
        **{name: getattr(watch, name) for name in _PASSED},
        "page": watch.page and [watch.page.folder, *pages],
        "record": watch.reservation and watch.reservation.describe(),
        "history": [watch.record.path, *history] if watch.record and history else None,
        "held": held,
        "survivors": survivors,
    }
    try:
        stderr = None if survivors else 2
        detached.start(
            detached.SUPERVISOR,
            __name__,
            json.dumps(order),
            stderr=stderr,
            descriptors=[*held, *pages, *history],
        )
    except OSError as error:
        log.debug("the job has no supervisor: %s", error)


def _is_open(record: OpenRecord) -> bool:
    """A program that makes itself a daemon closes our descriptors."""
    try:
        return os.path.samestat(os.fstat(record.descriptor), os.stat(record.path))
    except OSError:
        return False


def _shares_our_stderr(tree: Tree) -> bool:
    """Whoever reads the job's stderr to its end must not wait for us once the first process has let go of it."""
    try:
        return tree.root_is_running and os.path.samestat(
            os.stat(f"/proc/{proc.pid_of(tree.root)}/fd/2"), os.fstat(2)
        )
    except OSError as error:
        return isinstance(error, PermissionError)  # it has changed its user


def _pause(supervisor: Supervisor, watch: Watch, member: int) -> None:
    """Until the next look that needs the tree, or a member's end."""
    notice, until = proc.exit_notice(member), time.monotonic() + _IDLE_REFRESH_SECONDS
    while not select.select(notice, [], [], supervisor.pause)[0] and notice and watch.is_idle:
        supervisor.look()
        if time.monotonic() >= until:
            break
    for descriptor in notice:
        os.close(descriptor)


def _name_refusal(watch: Watch) -> None:
    record = watch.save()
    if (cap := watch.refusing_cap()) and not (record and record.status == 0):
        watch.say(refusal.line(cap, watch.tally.news()["peak"]))


def main(text: str) -> None:
    order = json.loads(text)
    page = None
    with contextlib.suppress(OSError, ValueError):  # a short job may have ended and tidied up already
        page = Page(*order["page"]) if order["page"] else None
        if page:
            page.keep()
    reservation = Reservation.described(order["record"], order["held"]) if order["record"] else None
    watch = Watch(page, reservation, strict=order["strict"])
    vars(watch).update({name: order[name] for name in _PASSED})
    watch.record = OpenRecord(*order["history"]) if order["history"] else None
    tree, have_stderr = watch.tree(order["survivors"]), not order["survivors"]
    watch.say = lambda message: tree.say(
        f"gpu-share: {message}\n".encode(errors="replace"), have_stderr=have_stderr
    )
    supervisor = Supervisor()
    supervisor.watches.add(watch)
    while not tree.is_empty():
        if have_stderr and not _shares_our_stderr(tree):
            have_stderr = False
            detached.release(2)
        watch.known = tree.members
        supervisor.look()
        _pause(supervisor, watch, next(iter(tree.members)))
        tree.refresh()
    watch.conclude()
    if watch.names_refusal:
        _name_refusal(watch)
    watch.close(remove=True)
    os._exit(0)
