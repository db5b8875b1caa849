"""What `explain` returns."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch.fx import Node

from .._operation.device import Unsupported
from .._selection import Selection, table
from ._program import Program
from ._step import arithmetic, call_of


@dataclass(frozen=True)
class LeftInTorch:
    """Nodes of one operation that torch runs between kernelyard's parts, for one reason."""

    operation: str
    count: int
    why: str


@dataclass(frozen=True, repr=False)
class GraphReport:
    """One of the graphs that torch has cut a model into."""

    name: str
    why: str
    """Which of the two serves, and why."""
    selection: Selection | None = None
    """For the sizes of its latest call, if it has had a choice."""
    parts: int = 0
    arithmetic: int = 0
    """Its operations on numbers, at the sizes that it was traced with."""
    share: float = 0.0
    """The fraction of those that are in kernelyard's parts."""
    left: tuple[LeftInTorch, ...] = ()

    @property
    def chosen(self) -> str:
        """`kernelyard` or `torch`."""
        return self.selection.chosen.kernel if self.selection else "torch"

    def __repr__(self) -> str:
        lines = [f"{self.name}: {self.chosen} serves: {self.why}"]
        if self.selection:
            lines += repr(self.selection).split("\n")[1:]
        if self.parts:
            count = "one part" if self.parts == 1 else f"{self.parts} parts"
            lines.append(f"kernelyard takes {self.share:.1%} of its arithmetic, in {count}")
        if self.left:
            rows = [(it.operation, str(it.count), it.why) for it in self.left]
            lines += table([("left in torch", "nodes", "why"), *rows]).split("\n")
        return "\n  ".join(lines)


class Report(tuple[GraphReport, ...]):
    """The graphs in the order that they were compiled. It prints as text."""

    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "no graph has been compiled"


def report_of(name: str, why: str, selection: Selection | None, program: Program) -> GraphReport:
    shapes, partition = program.shapes, program.partition

    def shape_of(node: Node) -> list[int]:
        return shapes.shape(shapes.type_of(node.meta["val"]), shapes.traced)

    def work(node: Node) -> int:
        try:
            return arithmetic(node, shape_of)
        except Unsupported:  # Its shape depends on data.
            return 0

    ours = sum(work(node) for node, step in partition.steps.items() if not step.is_view)
    total = ours + sum(map(work, partition.left))
    counts = Counter(
        (str(call_of(node)[0].target), why)
        for node, why in partition.left.items()
        if isinstance(node.meta.get("val"), torch.Tensor)
    )
    left = tuple(LeftInTorch(operation, count, why) for (operation, why), count in counts.items())
    share = ours / max(total, 1)
    return GraphReport(name, why, selection, len(partition.parts), total, share, left)
