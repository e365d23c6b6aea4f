"""Why memory was refused: this process's cap, its job's, or a full card."""

from gpu_share import _refusal
from gpu_share._inprocess import cards
from gpu_share._inprocess.device_budget import DeviceBudget
from gpu_share._inprocess.process_budget import ProcessBudget
from gpu_share._page.members import RefusalSizes
from gpu_share._sizes import MIB, mib
from gpu_share_adapters import guard
from gpu_share_adapters.guard import _library

# More than any allocator adds to a request.
_ROUNDING = 64 * MIB
OWN_LIMIT = " It asked for well below what is left, so look for a lower limit that the program sets itself."
_OTHERS_TOOK_IT = (
    "Programs without a reservation have taken this job's room; `gpu-share status` shows how much."
)


def explain(budget: ProcessBudget, framework: str, device: int | None, requested: int | None) -> str:
    """A sentence for an out-of-memory error. Without `device`, for the GPU on which most is held."""
    with budget.lock:
        devices = [a for a in budget.devices.values() if a.cap and device in (None, a.device)]
        gpu = max(devices, key=lambda a: sum(a.held()), default=None)
        if gpu is None or gpu.cap is None:
            return ""
        cap, free = gpu.cap, cards.free(gpu.device, gpu.card)
        most = min(gpu.allocatable() or 0, cap.size - gpu.held_back())
        room = max(0, most - max(sum(gpu.held()), gpu.live()))
        if requested and requested + _ROUNDING <= room and _library.awaits_room(gpu.device):
            return (
                f"gpu-share: your cap of {mib(cap.size)} would allow this, but the wait for room on GPU "
                f"{gpu.device} has ended without any. `gpu-share status` shows who holds it."
            )
        if free is not None and free < room and (requested or 0) <= room:
            has_reservation = any(page.limits.room for page in budget.pages)
            return (
                f"gpu-share: the card is full: GPU {gpu.device} has {mib(free)} free, while your cap of "
                f"{mib(cap.size)} would allow {mib(room)} more. "
                + (
                    _OTHERS_TOOK_IT
                    if has_reservation
                    else "Start jobs with `gpu-share run`, so that they wait for room."
                )
            )
        others, limit = _held_by_others(gpu, room, requested) or (0, cap.size)
        is_own_limit = not others and requested and requested + _ROUNDING <= room
        held = gpu.used() or sum(gpu.held()) + gpu.outside()
        if not (_library.settle_refusal(gpu.device) or is_own_limit):
            for page in budget.pages:
                page.note_refusal(RefusalSizes(requested or 0, held, others, limit))
        asking = f"This process {_refusal.asking(requested, held, others)}."
        if others:
            return (
                f"gpu-share: your cap of {mib(limit)} for the whole job refused this, not the card. {asking} "
                "Run fewer at once, or raise GPU_SHARE_JOB_LIMIT or --memory (under pytest, --gpu-memory)."
            )
        card = "the card" if free is None else f"the card, which has {mib(free)} free"
        cure = _refusal.cure(cap.source)
        return (
            f"gpu-share: your cap of {mib(cap.size)} on GPU {gpu.device} refused this, not {card}. {asking} "
            f"The context and libraries take {mib(cap.size - most)} of the cap, and {framework} has {mib(room)} left."
            + (OWN_LIMIT if is_own_limit else f" {cure[0].upper()}{cure[1:]}.")
        )


def _held_by_others(gpu: DeviceBudget, room: int, requested: int | None) -> tuple[int, int] | None:
    """What the job's other processes hold, and the job's limit, if they are why there is no room."""
    state = guard.state(gpu.device)
    if not (state and state.job_limit and state.job_used is not None):
        return None
    if state.job_used == state.used or state.job_limit - state.job_used >= room or (requested or 0) > room:
        return None
    return state.job_used - state.used, state.job_limit
