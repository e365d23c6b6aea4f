"""What a way in asks of `admit`."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_share._devices import Card
from gpu_share._devices.filters import Filter
from gpu_share._history import commands
from gpu_share._ledger import Request
from gpu_share._masking import mask
from gpu_share._page import Bound
from gpu_share._settings import Settings, program


@dataclass(frozen=True)
class JobSpec:
    """A job before it has a place."""

    settings: Settings
    #: For this user's history only. What other users can read gets just `program` and `label`.
    command: str = ""
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)
    #: Whether this very process is to be the job, by `Job.enter`.
    here: bool = False

    #: Whether to choose cards and wait for room. None leaves that to the settings.
    reserve: bool | None = None
    gpus: int = 1
    policy: str = "spread"
    only: Filter = field(default_factory=Filter)
    timeout: float | None = None
    #: False for a job from which its launcher hides every GPU, so that having none is no fault.
    uses_gpu: bool = True
    #: What to reserve, where the caller has worked that out for several jobs.
    need: Request | None = None
    #: The cards of a job that reserves nothing, as its share of a reservation around it.
    cards: tuple[Card, ...] = ()

    #: A further limit on each process, as for one test.
    temporary_limit: Bound | None = None
    #: False inside a `scratch` block, where the guard must let go of POOL_RETAIN.
    retains: bool = True
    #: Load the guard even without a cap, for a process whose caps come later.
    always_guarded: bool = False
    #: The job's own processes say what is not enforced, so its launcher neither warns nor stops it.
    #: It is a probe of ours, or only the frame for processes that are jobs, and so has no history.
    reports_itself: bool = False
    #: Under the variable alone, only a start of CUDA may wait for room.
    waits_at_start: bool = False
    #: The name by which the ledger and the history know it; by default that of the settings' program.
    program: str = ""
    #: Where a batch keeps the job's output, for the history.
    log_file: str = ""

    def __post_init__(self) -> None:
        # A whole command line that was quoted by mistake is taken for the program's name.
        object.__setattr__(self, "program", mask(self.program or program(self.settings) or "python"))

    @functools.cached_property
    def parsed_command(self) -> commands.Command:
        """What the history needs to know of the command."""
        if self.here:
            return commands.of_program(self.program, self.command)
        return commands.read(self.command, self.program)

    @property
    def label(self) -> str:
        """The job's name in `status`, the history and metrics."""
        return self.settings.label or commands.default_label(self.program, mask(self.command))
