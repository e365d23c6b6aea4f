"""What this process holds on its GPUs, and whether that is under a cap that holds."""

import gc
import sys
from collections.abc import Iterator

from gpu_share import _devices
from gpu_share._devices import cuda_driver
from gpu_share._inprocess import cards, pools
from gpu_share._inprocess.process_budget import ProcessBudget
from gpu_share._sizes import mib
from gpu_share_adapters import guard


def no_gpu() -> str | None:
    """Why this process has no GPU; None if it has one, or may have. The guard must have had its turn."""
    if not cards.absent():
        return None
    reasons = dict.fromkeys(_devices.obstacles().values())
    return f"no GPU ({'; '.join(reasons) or _devices.failure() or 'none was found'})"


def used(budget: ProcessBudget | None) -> dict[int, int | None]:
    """What nvidia-smi shows for this process on each GPU that it has started on; None where that is unknown."""
    uses, known = {}, budget.devices if budget else {}
    for device in range(cuda_driver.count() or max([*known, -1]) + 1):
        gpu = known.get(device)
        card = gpu.card if gpu else cards.find(device)
        use = cards.own_use(device, card) if card else None
        if use or cuda_driver.has_context(device):
            uses[device] = use
    return uses


def refusals() -> int:
    """How often the guard has refused this process memory, on all GPUs."""
    return sum(state.refusals for state in map(guard.state, range(cuda_driver.count() or 0)) if state)


def forget_garbage() -> None:
    """Free tensors that only a cycle holds, or the traceback that pytest keeps of the last failure."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    gc.collect()


def shed(budget: ProcessBudget) -> None:
    """Give back what earlier tests left behind: it would let this one past its cap, or count as its peak."""
    if live(budget):
        forget_garbage()
    drop_caches(budget)


def live(budget: ProcessBudget) -> int:
    """Bytes in the frameworks' tensors, on all GPUs."""
    with budget.lock:
        return sum(gpu.live() for gpu in budget.devices.values())


def drop_caches(budget: ProcessBudget | None) -> None:
    """Give back what the frameworks only cache. Without a budget, no adapter is attached to do it."""
    if budget:
        pools.trim(budget, lambda _: 0)
    elif used(None):
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()


def gaps(budget: ProcessBudget, peaks: dict[int, int]) -> list[str]:
    """Each way in which the cap in force does not hold. `peaks` is the most seen on each GPU under that cap."""
    with budget.lock:
        return [message for _, message in budget.failures()] or list(_unseen_gaps(budget, peaks))


def _unseen_gaps(budget: ProcessBudget, peaks: dict[int, int]) -> Iterator[str]:
    """The budget knows only of frameworks that have an adapter, and only of the present."""
    for device, use in used(budget).items():
        card = cards.find(device)
        cap = budget.cap(device, card) if card else None
        if cap is None:
            continue
        gpu = budget.devices.get(device)
        start = f"the cap of {mib(cap.size)} on GPU {device} is not enforced"
        if (most := max(use or 0, peaks.get(device, 0))) > cap.size:
            yield f"{start}: the process has held {mib(most)}"
        elif not budget.guard.active and not (gpu and gpu.allocators):
            yield f"{start}: no adapter knows what uses this GPU, and the guard is absent: {budget.guard.reason}"


def final_limits(budget: ProcessBudget) -> set[str]:
    """The frameworks that have started with a limit which they cannot change."""
    with budget.lock:
        allocators = [registered for gpu in budget.devices.values() for registered in gpu.allocators]
    return {registered.framework for registered in allocators if registered.is_final}
