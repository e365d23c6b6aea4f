"""What the tracker saw: numbered operations, and the life of each storage in those numbers."""

from array import array
from dataclasses import dataclass, field

ALIVE = 1 << 62


class Storage:
    """One allocation, whichever tensors view it. It holds memory during steps `born` to `died - 1`."""

    __slots__ = (
        "born",
        "by_product",
        "computed",
        "device",
        "died",
        "in_graph",
        "judged",
        "read",
        "size",
        "touches",
    )

    def __init__(self, device: str, size: int, born: int) -> None:
        self.device = device
        self.size = size
        self.born = born
        self.died = ALIVE
        self.touches = [born]  # the steps that read or wrote it, in order
        self.read = False
        self.computed = False  # filled from other tensors, so it may be the program's result
        self.by_product = False  # one of several outputs, which the caller cannot decline
        self.in_graph = False  # last read by an operation that autograd recorded
        self.judged = True  # False where some of its uses cannot be seen


@dataclass
class Trace:
    """The storages, and for each step its source line and whether it ran in a backward pass."""

    storages: list[Storage] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    line_of_step: "array[int]" = field(default_factory=lambda: array("I"))
    backward: bytearray = field(default_factory=bytearray)
    notes: list[str] = field(default_factory=list)

    def line(self, step: int) -> str:
        return self.lines[self.line_of_step[step]]
