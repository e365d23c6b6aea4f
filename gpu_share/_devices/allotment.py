"""Which cards are ours to hand out, and why the others are not. Pure."""

import re
from collections.abc import Mapping, Sequence

from gpu_share._devices import visibility
from gpu_share._devices.card import NVIDIA, Card
from gpu_share._devices.visibility import CUDA, HIP, ORDER, ROCR

_CONTAINER = "NVIDIA_VISIBLE_DEVICES"
_JOB_GPUS, _STEP_GPUS = "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"
# Slurm unsets these in a step without GPUs, but leaves the job's own list there.
_STEP_HAS_GPUS = (_STEP_GPUS, "SLURM_GPUS_ON_NODE", "SLURM_SHARDS_ON_NODE")


def selected(cards: Sequence[Card], environ: Mapping[str, str]) -> list[Card]:
    """What the visibility variables select, with every MIG instance, as a job can be given any of them."""
    if "SLURM_JOB_ID" in environ:
        environ = {**environ, ORDER: "PCI_BUS_ID"}  # the order in which Slurm's indices are meant
    geforces = [card for card in cards if card.vendor == NVIDIA]
    radeons = [card for card in cards if card.vendor != NVIDIA]
    return visibility.cuda_selection(geforces, environ) + visibility.rocm_selection(radeons, environ)


def obstacles(cards: Sequence[Card], environ: Mapping[str, str]) -> dict[Card, str]:
    """Why a card may not be given to a job, for each such card."""
    shown = selected(cards, environ)
    reasons: dict[Card, str] = {}
    memories: set[str] = set()
    for card in cards:
        # Compute instances of one GPU instance share its memory, which must not be promised twice.
        memory = card.alias.rpartition("/")[0] if card.alias else card.uuid
        reason = (
            card.problem
            or (None if card in shown else _hidden(card, environ))
            or not_given(card, environ)
            or _not_in_slurms_list(card, cards, environ)
            or ("it shares its memory with the MIG instance before it" if memory in memories else None)
        )
        if reason:
            reasons[card] = reason
        else:
            memories.add(memory)
    return reasons


def _hidden(card: Card, environ: Mapping[str, str]) -> str:
    names = [CUDA] if card.vendor == NVIDIA else [ROCR, HIP if HIP in environ else CUDA]
    return "hidden by " + " and ".join(f"{name}={environ[name][:100]!r}" for name in names if name in environ)


def not_given(card: Card, environ: Mapping[str, str]) -> str | None:
    """Slurm without device cgroups, and a privileged container, let us see more than they gave us."""
    if "SLURM_JOB_ID" in environ and not any(name in environ for name in (CUDA, ROCR, HIP, *_STEP_HAS_GPUS)):
        if _JOB_GPUS not in environ:
            return f"Slurm gave this job no GPU; ask for one with --gres, or set {CUDA}"
        if _is_srun_step(environ):
            return f"Slurm gave this step none of its job's GPUs; ask srun for one with --gres, or set {CUDA}"
    given = [entry.strip() for entry in environ.get(_CONTAINER, "").split(",")]
    by_uuid = card.vendor == NVIDIA and all(entry.startswith(("GPU-", "MIG-")) for entry in given)
    if by_uuid and not any(
        name and name.startswith(tuple(given)) for name in (card.uuid, card.parent, card.alias)
    ):
        return f"not given to this container by {_CONTAINER}"
    return None


def _is_srun_step(environ: Mapping[str, str]) -> bool:
    """The batch and interactive steps have no number, or one just below 2^32."""
    return re.fullmatch("[0-9]{1,9}", environ.get("SLURM_STEP_ID", "")) is not None


def _not_in_slurms_list(card: Card, cards: Sequence[Card], environ: Mapping[str, str]) -> str | None:
    """Where Slurm sets no visibility variable, its list decides. That counts all of the node's devices."""
    name = _STEP_GPUS if _STEP_GPUS in environ else _JOB_GPUS
    selectors = (CUDA,) if card.vendor == NVIDIA else (ROCR, HIP, CUDA)
    if "SLURM_JOB_ID" not in environ or name not in environ or any(each in environ for each in selectors):
        return None
    given = {entry.strip() for entry in environ[name].split(",")} - {""}
    split = {each.parent for each in cards}
    devices = [each for each in cards if each.vendor == card.vendor and each.uuid not in split]
    # Under a device cgroup only the given ones can be opened, and their places here say nothing.
    if sum(each.numbered for each in devices) <= len(given) or any(
        str(at) in given for at, each in enumerate(devices) if each == card
    ):
        return None
    return f"not given to this job by {name}={environ[name][:100]!r}"
