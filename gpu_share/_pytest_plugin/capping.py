"""One test's cap, from its set-up to its teardown: the marker and the fixture."""

import contextlib
import os
import warnings
from collections.abc import Generator
from typing import Any

import pytest

import gpu_share
from gpu_share import _env
from gpu_share._api.activation import runtime
from gpu_share._errors import GpuShareError, NotEnforcedError
from gpu_share._inprocess.process_budget import ProcessBudget
from gpu_share._pytest_plugin import NAME, asks, holdings, isolation, marker, report
from gpu_share._pytest_plugin.marker import Marker
from gpu_share._pytest_plugin.peaks import Meter
from gpu_share._sizes import mib

_ADVICE = f"Run the test in a fresh process, with @pytest.mark.{NAME}(size, isolated=True)."


class GpuMemory:
    """What the `gpu_memory` fixture gives a test."""

    def __init__(self, test: "_Test | None", fault: str | None) -> None:
        self._running, self._fault = test, fault

    @property
    def _test(self) -> "_Test":
        """Only another fixture can meet the fault here: a test that has one fails without being called."""
        return self._running or pytest.fail(self._fault or "", pytrace=False)

    def cap(self, size: str | int) -> None:
        """Cap the rest of this test. A later call replaces this one; none raises the marker's or the run's cap."""
        try:
            self._test.recap(marker.sized(size, f"{NAME}.cap"))
        except GpuShareError as error:
            raise pytest.fail.Exception(f"gpu-share: {error}", pytrace=False) from None

    @property
    def limit(self) -> int | None:
        """The cap in force on the first GPU in bytes, or None."""
        return gpu_share.limit()

    @property
    def peak(self) -> int | None:
        """The most bytes that the process has held on one GPU in this test; None if the driver does not tell."""
        return self._test.meter.peak


class _Test:
    """The caps and the meter of the test that is running."""

    def __init__(self, budget: ProcessBudget, mark: Marker | None, *, may_isolate: bool) -> None:
        self._budget, self._may_isolate = budget, may_isolate
        self._marked, self._own = contextlib.ExitStack(), contextlib.ExitStack()
        self._final_before = holdings.final_limits(budget)
        #: Frameworks that started under this test's cap and will keep it, with the cap's source.
        self.stuck: dict[str, str] = {}
        self.limit: int | None = None
        holdings.shed(budget)
        if mark:
            self._marked.enter_context(runtime.tightened(mark.size, mark.source))
        self.meter = Meter(budget)
        self._refusals_before = holdings.refusals()

    def recap(self, cap: Marker) -> None:
        self._note_starts()
        self.meter.read()
        self._own.close()
        holdings.shed(self._budget)
        self._own.enter_context(runtime.tightened(cap.size, cap.source))
        self.meter.forget_samples()
        self._refusals_before = holdings.refusals()
        self.check()

    def check(self) -> None:
        """Raise NotEnforcedError if a cap that this test asked for does not hold."""
        if self._budget.temporary_limit and (gaps := holdings.gaps(self._budget, self.meter.samples)):
            raise NotEnforcedError(f"{'; '.join(gaps)}. {_ADVICE if self._may_isolate else ''}".strip())

    def refusal(self) -> str | None:
        """A sentence for the report of a failure, if this test's own cap has refused it memory."""
        size, source = self._budget.temporary_limit or (0, "")
        if holdings.refusals() <= self._refusals_before or gpu_share.limit() != size:
            return None
        return (
            f"The cap of {mib(size)} from {source} refused this test memory. "
            "If that is why the test failed, raise the cap."
        )

    def end(self) -> None:
        with self._marked, self._own:
            self.meter.stop()
            self._note_starts()
            self.limit = gpu_share.limit()

    def _note_starts(self) -> None:
        final, temporary_limit = holdings.final_limits(self._budget), self._budget.temporary_limit
        # Where the run's own cap is the lower one, the framework has what later tests would give it too.
        if temporary_limit and self._may_isolate and gpu_share.limit() == temporary_limit[0]:
            self.stuck.update(
                dict.fromkeys(
                    final - self._final_before, f"{mib(temporary_limit[0])} of {temporary_limit[1]}"
                )
            )
        self._final_before = final


def _budget_in_force() -> ProcessBudget | None:
    """The budget, if the settings hold anyway. To look at a run must not put its `.env` in force."""
    with contextlib.suppress(GpuShareError):  # reported by whatever starts CUDA
        return runtime.budget if any(map(_env.is_ours, os.environ)) else None
    return None


def _limit_in_force() -> int | None:
    return gpu_share.limit() if _budget_in_force() else None


def _onlooker() -> Meter:
    """A meter for a test that has no cap of its own. What earlier tests cached would count as its peak."""
    budget = _budget_in_force()
    holdings.drop_caches(budget)
    return Meter(budget)


def _is_our_fault(call: pytest.CallInfo[None]) -> bool:
    error = call.excinfo and call.excinfo.value
    return isinstance(error, pytest.fail.Exception) and str(error).startswith("gpu-share:")


class Capping:
    """The hooks around each test. Registered once an option, a marker or the fixture has asked."""

    def __init__(self, config: pytest.Config, *, whole_run: bool) -> None:
        self._config, self._whole_run = config, whole_run
        self._budget: ProcessBudget | None = None
        self._no_gpu: str | None = None
        self._test: _Test | None = None
        #: Why the running test must fail instead of being called.
        self._fault: str | None = None
        self._notes: list[str] = []
        #: What the report shows of the running test.
        self._meter: Meter | None = None
        #: Whether a test has raised since garbage was last collected, and the bytes in tensors after that.
        self._has_raised, self._kept = False, 0

    def get_ready(self) -> None:
        """Load the guard before an earlier test loads the driver. A fault is left for the tests that it concerns."""
        with contextlib.suppress(GpuShareError):
            self._ready()

    def for_fixture(self, item: pytest.Item) -> GpuMemory:
        if self._test is None:
            self._begin(item)
        return GpuMemory(self._test, self._fault)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if isolation.is_child(self._config) or not item.get_closest_marker(NAME):
            return None
        try:
            budget = self._ready()
            mark = marker.read(item) if budget else None
        except GpuShareError:
            return None  # the set-up meets it again, and reports it
        if not (budget and mark and mark.isolated):
            return None
        isolation.run(item, nextitem, mark, budget)
        return True

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._whole_run:
            self.get_ready()
        self._collect_garbage()
        # The lack of a GPU is not left to the fixture: one of wider scope comes first, and may meet it.
        if item.get_closest_marker(NAME) or (self._no_gpu and asks(item)):
            self._begin(item)
        if self._config.getoption("gpu_memory_report"):
            self._meter = self._test.meter if self._test else _onlooker()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        if fault := self._fault or self._breach():
            pytest.fail(fault, pytrace=False)
        yield
        if fault := self._fault or self._breach() or self._breach_of_the_run():
            pytest.fail(fault, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        finally:
            self._end(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        made = yield
        self._has_raised |= call.excinfo is not None and (hasattr(made, "wasxfail") or made.failed)
        if hasattr(made, "wasxfail") and _is_our_fault(call):  # not the failure that the test expects
            del made.wasxfail
            made.outcome = "failed"
        if made.failed and call.when == "setup" and self._fault:
            made.sections.append(("gpu-share", self._fault))
        if made.failed and call.excinfo and (notes := self._notes_on(call.excinfo)):
            made.sections.append(("gpu-share", notes))
        return made

    def pytest_sessionfinish(self) -> None:
        if self._test:  # the run was interrupted
            self._test.end()
            self._test = None
        if self._meter:
            self._meter.stop()

    def _notes_on(self, error: pytest.ExceptionInfo[BaseException]) -> str | None:
        """What to add to the report of a failure. The cap is named only if the error does not name it already."""
        if "gpu-share:" in error.exconly():  # str() would raise for an exception with a broken __str__
            return "\n".join(self._notes)
        return self._test.refusal() if self._test else None

    def _collect_garbage(self) -> None:
        """Free the tensors that an earlier test's traceback or cycles hold. That is slow, so it needs a reason."""
        if self._budget is None:
            return
        if self._has_raised or holdings.live(self._budget) > self._kept:
            holdings.forget_garbage()
            holdings.drop_caches(self._budget)
        self._has_raised, self._kept = False, holdings.live(self._budget)

    def _ready(self) -> ProcessBudget | None:
        """The budget, or None without a GPU."""
        if self._budget is None:
            self._budget = runtime.load_guard()
            self._no_gpu = holdings.no_gpu()
        return None if self._no_gpu else runtime.budget

    def _begin(self, item: pytest.Item) -> None:
        try:
            if budget := self._ready():
                is_child = isolation.is_child(self._config)
                self._test = _Test(budget, marker.read(item), may_isolate=not is_child)
            else:
                self._go_without_gpu()
        except GpuShareError as error:
            self._fault = f"gpu-share: {error}"

    def _go_without_gpu(self) -> None:
        if self._config.getoption("require_gpu"):
            raise GpuShareError(f"{self._no_gpu}, and --require-gpu forbids skipping this test")
        if self._budget and self._budget.options.require_gpu:
            raise GpuShareError(f"{self._no_gpu}, and GPU_SHARE_REQUIRE_GPU forbids skipping this test")
        raise pytest.skip.Exception(self._no_gpu or "", _use_item_location=True)

    def _breach(self) -> str | None:
        try:
            if self._test:
                self._test.check()
        except GpuShareError as error:
            return f"gpu-share: {error}"
        return None

    def _breach_of_the_run(self) -> str | None:
        gaps = holdings.gaps(runtime.budget, {}) if self._whole_run else []
        return f"gpu-share: {'; '.join(gaps)}." if gaps else None

    def _end(self, item: pytest.Item) -> None:
        test, self._test, self._fault = self._test, None, None
        meter, self._meter = self._meter, None
        if test:
            test.end()
        if meter:
            meter.stop()
            report.record(item, meter.peak, meter.tensors, test.limit if test else _limit_in_force())
        for framework, cap in test.stuck.items() if test else ():
            self._notes.append(
                f"{framework} started in {item.nodeid}, and later tests keep the {cap}, as it cannot change its "
                "limit. Give that test a fresh process with isolated=True."
            )
            warnings.warn(pytest.PytestWarning(f"gpu-share: {self._notes[-1]}"), stacklevel=1)
