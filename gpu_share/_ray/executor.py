"""The executor that runs jobs on a Ray cluster: a task for each, which runs it as a batch of one on its node."""

import contextlib
import hashlib
import logging
import os
import signal
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_share import _caps, _env, _settings
from gpu_share._batch import remains
from gpu_share._batch.executor import Attempt, AttemptEnding, RoundRobin
from gpu_share._batch.joblist import ListedJob
from gpu_share._batch.local import LocalExecutor
from gpu_share._batch.plans import Ceiling, JobPlan
from gpu_share._errors import GpuShareError, NotEnforcedWarning, SettingsError
from gpu_share._log import log
from gpu_share._os import stopping
from gpu_share._ray import nodes as ray_nodes
from gpu_share._settings import Given
from gpu_share._sizes import MIB, spell

# A log travels in the task's result.
LARGEST_LOG = 64 * MIB

_OF_THE_NODE = ("state_dir", "reserve")
_CONNECT_SECONDS = 10
_ROLL_CALL_SECONDS = 2
# A file of random bytes beside the logs, by which every run of the batch knows the jobs of earlier runs.
_IDENTITY = ".batch.ray"
_SWEEP_SECONDS = 180


@dataclass(frozen=True)
class RayOrder:
    """All that a node needs to run a job."""

    job: ListedJob
    flags: dict[str, Given]
    folder: str
    #: The card dealt to a job that reserves nothing.
    card: str | None
    #: The per-program overrides in the batch's environment, for the programs that the job starts.
    overrides: dict[str, str]
    #: Is in the name of the job's log on the node, by which a later run of the batch finds the job.
    mark: str


class RayExecutor:
    """See `Executor`. Ray queues what is offered, so an offer is always taken."""

    obstacle = ""

    def __init__(self, address: str) -> None:
        self._ray = _connect(address)
        self._nodes = ray_nodes.nodes()
        # Ray would run a command again after a crash, and a command need not be safe to run twice.
        self._task = self._ray.remote(num_cpus=1, max_retries=0)(run_on_node)
        self._round_robin = RoundRobin()
        self._running: dict[Any, Attempt] = {}
        #: The nodes that could take each task when it was submitted.
        self._hosts: dict[Any, set[str]] = {}
        self._counted = time.monotonic()
        self._mark = ""

    def check(self, plan: JobPlan) -> None:
        self._options(plan)

    def width(self, *, capped: bool) -> int:
        return sum(max(len(node.cards), node.cpus if capped else 0) for node in self._nodes)

    def ceiling(self) -> Ceiling:
        largest = max(max(node.cards.values()) for node in self._nodes)
        # What else is on that card cannot be seen from here, and a request for all of it would wait for that.
        return Ceiling(largest * 95 // 100, largest)

    def take_over(self, logs: Path) -> None:
        remains.stop(logs)
        identity = logs / _IDENTITY
        try:
            if not (has_run := identity.exists()):
                identity.write_bytes(os.urandom(16))
            # The path counts too, so that a batch in a copy of the folder leaves this one's jobs alone.
            self._mark = hashlib.sha256(identity.read_bytes() + bytes(logs.resolve())).hexdigest()[:16]
            places = [{ray_nodes.CARD + next(iter(node.cards)): 1} for node in self._nodes if has_run]
            sweep = self._ray.remote(num_cpus=0)(stop_on_node)
            sweeps = [sweep.options(resources=place).remote(self._mark) for place in places]
            self._ray.get(sweeps, timeout=_SWEEP_SECONDS)
        except self._ray.exceptions.RayError as error:
            raise GpuShareError(
                f"a Ray node has not said that this batch's earlier jobs have ended ({type(error).__name__}); "
                f"try again, or remove {identity} if you know that they have"
            ) from None
        except OSError as error:
            raise GpuShareError(f"cannot keep {identity}: {error.strerror}; give other --logs") from None

    def offer(self, attempt: Attempt) -> bool:
        options, card = self._options(attempt.plan) if attempt.job.uses_gpu else {}, None
        if not options:
            self._nodes = ray_nodes.nodes()  # a card of a node that has died would never come free
            card = self._round_robin.deal(attempt, (uuid for node in self._nodes for uuid in node.cards))
            options = {"resources": {ray_nodes.CARD + card: 1}}
        order = RayOrder(
            attempt.job, _flags(attempt.plan), os.getcwd(), card, _overrides(os.environ), self._mark
        )
        task = self._task.options(name=f"line {attempt.job.line}", **options).remote(order)
        self._running[task] = attempt
        size = options["resources"].get(ray_nodes.MEMORY, 0) * MIB
        able = (node for node in self._nodes if max(node.cards.values()) >= size)
        self._hosts[task] = {node.id for node in able if card is None or card in node.cards}
        return True

    def withdraw(self) -> None:
        """Every offer has been taken."""

    def collect(self, timeout: float) -> list[tuple[Attempt, AttemptEnding]]:
        if not self._running:  # the batch is paused, and Ray would not wait
            time.sleep(timeout)
        self._ray.wait(list(self._running), timeout=timeout)
        ready, _ = self._ray.wait(list(self._running), num_returns=len(self._running) or 1, timeout=0)
        return [(self._running[task], self._settle(task)) for task in ready] or self._stranded()

    def job_ids(self) -> dict[str, Attempt]:
        return {}

    def stop(self, signal: int, impatient: Callable[[], bool], grace: float) -> None:
        """Ray's cancelling carries no `grace`, so the nodes give the usual one."""
        waiting = list(self._running)
        for task in waiting:
            self._ray.cancel(task)
        deadline = time.monotonic() + stopping.GRACE_SECONDS + 5
        while waiting and time.monotonic() < deadline and not impatient():
            _, waiting = self._ray.wait(waiting, num_returns=len(waiting), timeout=0.1)
        self._ray.shutdown()  # which ends the workers that remain, and their supervisors the jobs

    def _stranded(self) -> list[tuple[Attempt, AttemptEnding]]:
        """Give up the jobs whose nodes have all died. Ray would keep them queued forever."""
        if time.monotonic() - self._counted < _ROLL_CALL_SECONDS:
            return []
        self._counted = time.monotonic()
        try:
            self._nodes = ray_nodes.nodes()
            alive = {node.id for node in self._nodes}
        except SettingsError:
            alive = set()
        ended, problem = [], "every Ray node that could run it has died"
        for task in [task for task, hosts in self._hosts.items() if not hosts & alive]:
            self._ray.cancel(task)
            attempt = self._forget(task)
            attempt.note(problem)
            ended.append((attempt, AttemptEnding(None, problem=problem)))
        return ended

    def _forget(self, task: Any) -> Attempt:
        del self._hosts[task]
        attempt = self._running.pop(task)
        self._round_robin.take_back(attempt)
        return attempt

    def _options(self, plan: JobPlan) -> dict[str, Any]:
        limits = _caps.limits(plan.settings)
        sizes = {}
        for field in ["job_limit"] if "job_limit" in limits else limits:
            (card, amount), *others = limits[field].entries
            source = _settings.describe(plan.settings, field)
            if card or others or amount.bytes is None:
                raise SettingsError(
                    f"{source} depends on the GPU, which Ray has yet to choose; write one size, such as 4GiB"
                )
            sizes[amount.bytes] = source
        # A request that depends on the GPU still holds on the node, but Ray then counts the whole cap.
        entries = plan.settings.memory_request.entries if plan.settings.memory_request else ()
        request = entries[0][1].bytes if [card for card, _ in entries] == [None] else None
        return ray_nodes.options(*min(sizes.items()), self._nodes, request) if sizes else {}

    def _settle(self, task: Any) -> AttemptEnding:
        attempt = self._forget(task)
        try:
            ending, output, warned = self._ray.get(task)
            for warning in warned:
                log.warning("%s", warning)
            with attempt.log.open("ab") as file:
                file.write(output)
        except (self._ray.exceptions.RayError, OSError) as error:
            attempt.note(str(error))
            cause = getattr(error, "cause", None) or error
            first_line = str(cause).strip().partition("\n")[0]
            return AttemptEnding(None, problem=f"{type(cause).__name__}: {first_line}")
        assert isinstance(ending, AttemptEnding)
        return ending


def stop_on_node(mark: str) -> None:
    """The Ray task that ends what a killed batch has left on a node."""
    remains.stop_where(lambda log_file: f"-{mark}-" in log_file)


def run_on_node(order: RayOrder) -> tuple[AttemptEnding, bytes, list[str]]:
    """The Ray task. It returns our warnings too, as nobody reads a worker's stderr."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NotEnforcedWarning)
        ending, output = _run(order)
    told = (str(each.message) for each in caught if each.category is NotEnforcedWarning)
    return ending, output, [f"on {socket.gethostname()}, {text.removeprefix('gpu-share: ')}" for text in told]


def _run(order: RayOrder) -> tuple[AttemptEnding, bytes]:
    """The job is a process of its own, so this worker stays clean and may be reused."""
    if not os.path.isdir(order.folder):
        raise GpuShareError(
            f"{socket.gethostname()} has no folder {order.folder}; start in one that all nodes have"
        )
    environ = {**os.environ, **order.overrides, **ray_nodes.own_cards(order.card)}
    settings = _settings.load(program=order.job.program, flags=order.flags, environ=environ)
    executor = LocalExecutor(settings, environ=environ, folder=order.folder, logs_are_temporary=True)
    with tempfile.TemporaryDirectory(prefix=f"gpu-share-job-{order.mark}-") as scratch:
        attempt = Attempt(
            order.job, JobPlan(settings, explicit="job_limit" in order.flags), Path(scratch, "log")
        )
        try:
            while not executor.offer(attempt):
                executor.collect(0.1)
            while not (ended := executor.collect(0.1)):
                pass
        finally:  # Ray cancels a task with KeyboardInterrupt
            executor.stop(signal.SIGTERM, lambda: False)
        return ended[0][1], _tail(attempt.log)


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        cut = max(0, path.stat().st_size - LARGEST_LOG)
        file.seek(cut)
        notice = f"gpu-share: only the last {spell(LARGEST_LOG)} of this log follow\n" if cut else ""
        return notice.encode() + file.read(LARGEST_LOG)


def _flags(plan: JobPlan) -> dict[str, Given]:
    """The settings as given here, which outrank those of the node."""
    fields = (name.removeprefix(_env.PREFIX).lower() for name in _settings.as_variables(plan.settings))
    given = {field: _settings.given(plan.settings, field) for field in fields if field not in _OF_THE_NODE}
    return {field: value for field, value in given.items() if value}


def _overrides(environ: Mapping[str, str]) -> dict[str, str]:
    ours = (name for name in environ if name.upper().startswith(_env.PREFIX) and "__" in name)
    local = tuple(map(_settings.variable, (*_OF_THE_NODE, "env_file")))
    return {name: environ[name] for name in ours if not name.upper().startswith(local)}


def _connect(address: str) -> Any:
    if address != "auto":
        _knock(address)
    ray = ray_nodes.import_ray()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
        raise GpuShareError(f"--ray {address}: cannot join the cluster: {error}") from None
    return ray


def _knock(address: str) -> None:
    """Ray tries a wrong address for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and int(port) < 65536):
        raise SettingsError(
            f"--ray {address[:80]!r} is not an address; write the head node's HOST:PORT, or auto"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise GpuShareError(
            f"--ray {address}: nothing answers there ({error}); give the address that `ray start --head` printed"
        ) from None
