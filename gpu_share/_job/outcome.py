"""How a job ended."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """What a launcher passes on."""

    #: The exit status, or minus the signal. Never 0 for a job that STRICT has stopped.
    status: int
    seconds: float
    #: Whether its cap refused it memory. It may have coped.
    refused: bool = False
    #: What the witness has said, and whether the job was stopped for it.
    escapes: tuple[str, ...] = ()
    stopped: bool = False
    #: Whether `gpu-share cancel` ended it.
    cancelled: bool = False
    #: The last signal that asked the launcher to end it.
    interrupted_by: int | None = None
    #: If it failed after a refusal: the cap that refused it, in bytes and with its source.
    refused_by: tuple[int, str] | None = None
    peak: int | None = None
