"""Why memory was refused: this process's cap, its job's, or a full card."""

import contextlib
import os

from gpu_share._process import REFUSAL_FILE
from gpu_share._runtime import cards
from gpu_share._runtime.account import Account
from gpu_share._runtime.books import Books
from gpu_share._sizes import MIB, mib
from gpu_share_adapters import guard

# More than any allocator adds to a request.
_ROUNDING = 64 * MIB
_OWN_LIMIT = (
    " The request was well below what is left, so look for a lower limit that the program sets itself: under the "
    "guard, its memory fraction is a fraction of the cap."
)


def explain(books: Books, framework: str, device: int | None, requested: int | None) -> str:
    """A sentence for an out-of-memory error. Without `device`, for the GPU on which most is held."""
    with books.lock:
        accounts = [a for a in books.accounts.values() if a.cap and device in (None, a.device)]
        account = max(accounts, key=lambda a: sum(a.held()), default=None)
        if account is None or account.cap is None:
            return ""
        cap, free = account.cap, cards.free(account.card)
        room = max(0, (books.pool(account) or 0) - max(sum(account.held()), account.live()))
        if free is not None and free < room and (requested or 0) <= room:
            return (
                f"gpu-share: the card is full: GPU {account.device} has {mib(free)} free, while your cap of "
                f"{mib(cap.size)} would allow {mib(room)} more. Start jobs with `gpu-share run`, so that they wait "
                "for room."
            )
        _note_refusal(account.device)
        return _job_is_full(account, room, requested) or (
            f"gpu-share: your cap of {mib(cap.size)} on GPU {account.device} refused this, not the card, which has "
            f"{mib(free)} free. After {mib(cap.overhead)} for the context and libraries, {framework} has "
            f"{mib(room)} of it left. Use less, or raise {cap.source}."
            + (_OWN_LIMIT if requested and requested + _ROUNDING <= room else "")
        )


def _job_is_full(account: Account, room: int, requested: int | None) -> str | None:
    state = guard.state(account.device)
    if not (state and state.job_limit and state.job_used is not None):
        return None
    if state.job_limit - state.job_used >= room or (requested or 0) > room:
        return None
    return (
        f"gpu-share: your cap for the whole job refused this, not the card: its processes hold {mib(state.job_used)} "
        f"of {mib(state.job_limit)} on GPU {account.device}. Run fewer at once, or raise "
        "GPU_SHARE_JOB_LIMIT or --memory (under pytest, --gpu-memory)."
    )


def _note_refusal(device: int) -> None:
    if path := os.environ.get(REFUSAL_FILE):
        with contextlib.suppress(OSError), open(path, "a") as file:
            file.write(f"{os.getpid()} {device}\n")
