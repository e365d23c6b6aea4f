"""The words for a refusal, which are the same in a framework's error, in `run`, in a batch and in the history."""

import re

from gpu_share._sizes import LEARNED, mib

_VALUE = re.compile(r"^(--[a-z-]+) \S+|^(GPU_SHARE_\w+)=\S+")


def asking(asked: int | None, held: int, others: int = 0) -> str:
    """What the refused process did. `others` is what the job's other processes held under the same cap."""
    beside = f" beside {mib(others)} in the job's other processes" if others else ""
    return f"asked for {mib(asked) if asked else 'more'} while holding {mib(held)}{beside}"


def cure(source: str) -> str:
    """What to do, given the description of the setting that the cap comes from."""
    if LEARNED in source:
        return f"the next run gets more, up to the ceiling of auto. This cap is from {source}"
    return f"raise {setting(source)}"


def possible_cure(source: str) -> str:
    """For a job that has failed. It may have coped with the refusal, and failed later for another reason."""
    return cure(source) if LEARNED in source else f"if that is why it failed, {cure(source)}"


def setting(source: str) -> str:
    """The description of a setting without its value, which after "raise" would read as the value to raise it to."""
    return _VALUE.sub(lambda found: found[1] or found[2], source)
