"""What serves each step of a graph, as data and as a table."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ._selection import Selection, microseconds, table, to_selection

_COLUMNS = ("jobs", "operations", "kernel", "device", "time", "saved")


@dataclass(frozen=True)
class GraphStep:
    """One of a graph's jobs, or a group of them that a fused kernel may serve."""

    jobs: tuple[int, ...]
    """By their order in the function, counting from 1."""
    operations: tuple[str, ...]
    problem: str
    selection: Selection
    """What serves it. A group's reference, `unfused`, runs its jobs one by one."""
    saved_seconds: float | None
    """For a fused group, how much sooner it ends than its jobs one by one."""
    members: tuple["GraphStep", ...]
    """For a group that is not fused, each of its jobs."""


class Explanation(tuple[GraphStep, ...]):
    """A graph's steps, in the order that they run. It shows as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        return table([_COLUMNS, *_rows(self, indent="")])


def _rows(steps: tuple[GraphStep, ...], indent: str) -> Iterator[tuple[str, ...]]:
    for step in steps:
        chosen = step.selection.chosen
        yield (
            indent + "+".join(map(str, step.jobs)),
            "+".join(step.operations),
            str(chosen),
            chosen.device,
            microseconds(chosen.seconds),
            microseconds(step.saved_seconds),
        )
        yield from _rows(step.members, indent + "  ")


def read_explanation(text: str) -> Explanation:
    return Explanation(map(_step, json.loads(text)))


def _step(report: dict[str, Any]) -> GraphStep:
    return GraphStep(
        jobs=tuple(report["jobs"]),
        operations=tuple(report["operations"]),
        problem=report["problem"],
        selection=to_selection(*report["selection"]),
        saved_seconds=report["saved_seconds"],
        members=tuple(map(_step, report["members"])),
    )
