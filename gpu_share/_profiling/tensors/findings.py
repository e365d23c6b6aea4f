"""The results of the tensor analysis, and their wording."""

from dataclasses import dataclass

from gpu_share._sizes import KIB, MIB

KEPT, EARLY, IDLE, UNUSED = "kept_after_last_use", "allocated_early", "idle_across_peak", "never_used"
UNSEEN = (
    "Not seen: what compiled graphs, CUDA graphs and custom kernels read or allocate, "
    "and the scratch space inside one operation."
)
_WORDING = {
    KEPT: ("kept after its last use", "release it there"),
    EARLY: ("allocated long before its first use", "create it there"),
    IDLE: ("idle across the peak", "move it off the device, or make it again, between its uses"),
    UNUSED: ("never used", "do not create or keep it"),
}


@dataclass(frozen=True)
class Finding:
    """Memory that is held for nothing across the peak. Sizes are bytes; lines are `file:number`."""

    kind: str
    size: int  # held for nothing at the peak, over all repeats
    peak_drop: int  # if this finding alone were fixed
    count: int  # the storages merged into it
    allocated_at: str
    first_used_at: str | None
    last_used_at: str | None
    in_autograd_graph: bool

    def __str__(self) -> str:
        what, cure = _WORDING.get(self.kind, (self.kind, ""))
        if self.in_autograd_graph:
            cure += "; if only autograd holds it, use torch.no_grad() or detach()"
        repeats = f" ({self.count:,} tensors)" if self.count > 1 else ""
        rows = [
            f"{amount(self.size)} {what}{repeats}: the peak would drop by {amount(self.peak_drop)}",
            f"allocated  {self.allocated_at}",
        ]
        if self.kind == EARLY:
            rows.append(f"first use  {self.first_used_at}")
        rows += [f"last use   {self.last_used_at or 'none'}", f"fix        {cure}"]
        return "\n     ".join(rows)


@dataclass(frozen=True)
class Analysis:
    """The findings on one device, the largest drop first."""

    device: str
    operations: int
    peak: int
    peak_at: str
    lowest_peak: int  # with every finding fixed
    findings: list[Finding]
    notes: list[str]

    def text(self, most: int = 10) -> str:
        if not self.peak:
            return f"No tensor was seen on {self.device}."
        rows = [f"Tensors on {self.device} peak at {amount(self.peak)}, at {self.peak_at}"]
        rows += [f"{rank:3}. {finding}" for rank, finding in enumerate(self.findings[:most], start=1)]
        if len(self.findings) > most:
            rows.append(f"     and {len(self.findings) - most:,} smaller findings")
        if self.findings:
            saved = 1 - self.lowest_peak / max(self.peak, 1)
            rows.append(f"With every fix the peak would be {amount(self.lowest_peak)}, {saved:.0%} lower.")
        else:
            rows.append("Nothing was found that would lower the peak.")
        return "\n".join([*rows, *self.notes, UNSEEN])


def amount(size: int) -> str:
    """A size that stays readable for a laptop's small tensors."""
    if size >= MIB:
        return f"{size / MIB:,.1f} MiB"
    return f"{size / KIB:,.1f} KiB" if size >= KIB else f"{size} B"
