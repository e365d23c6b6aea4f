"""`auto` as a limit, and the figure that later takes its place while the value remembers that it was `auto`."""

from gpu_share._sizes import Amount, Limit, parse_amount, parse_limit

FIELDS = ("memory_limit", "job_limit")

_WHOLE_CARD = Amount(ratio=1.0)


class Auto(Limit):
    """Until it has a figure, it holds a job to the ceiling: what follows `auto:`, or else the card."""

    @property
    def ceiling(self) -> Amount:
        return self.entries[0][1]

    def __str__(self) -> str:
        return "auto" if self.ceiling == _WHOLE_CARD else f"auto:{self.ceiling}"


def is_auto(text: str) -> bool:
    return text.partition(":")[0].strip().lower() == "auto"


def limit(text: str) -> Limit:
    """Read MEMORY_LIMIT or JOB_LIMIT."""
    return parse(text) if is_auto(text) else _without_auto(text)


def parse(text: str) -> Auto:
    _, colon, ceiling = text.partition(":")
    return Auto(((None, parse_amount(ceiling) if colon else _WHOLE_CARD),))


def _without_auto(text: str) -> Limit:
    if "auto" in text.lower():
        raise ValueError("auto stands alone, for all GPUs; write auto, or auto:8GiB to give it a ceiling")
    return parse_limit(text)
