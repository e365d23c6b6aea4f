"""What a steward is told of its job, on its command line."""

import json
from dataclasses import asdict, dataclass, field

from gpu_share._os import detached

_MODULE = "gpu_share._steward.start"


@dataclass(frozen=True)
class Place:
    """The request of a job that waits only when it starts CUDA. Sizes are bytes by card UUID."""

    ledger: str
    sizes: dict[str, int]
    process_caps: dict[str, int] = field(default_factory=dict)
    priority: int = 0
    #: The identity of the job's first process.
    root: str = ""


@dataclass(frozen=True)
class Orders:
    """Times are seconds."""

    #: After this long without a member on a card the job holds nothing. None if it keeps its room.
    idle_after: float | None = None
    timeout: float | None = None
    is_quiet: bool = False
    place: Place | None = None

    def command(self) -> tuple[str, ...]:
        """What starts the steward, given the page's folder as one more word."""
        words = detached.python(_MODULE)
        return (*words, self._text()) if words else ()

    def start(self, folder: str) -> None:
        """Raises OSError."""
        detached.start(detached.STEWARD, _MODULE, self._text(), folder)

    @classmethod
    def read(cls, text: str) -> "Orders":
        found = json.loads(text)
        return cls(**found | {"place": found["place"] and Place(**found["place"])})

    def _text(self) -> str:
        return json.dumps(asdict(self))
