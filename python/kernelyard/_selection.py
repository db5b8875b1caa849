"""A choice of kernel, as data and as a table."""

import json
from dataclasses import dataclass, field
from html import escape
from typing import Any

_COLUMNS = ("kernel", "device", "time", "samples", "standing")


@dataclass(frozen=True)
class Candidate:
    """A kernel with its parameters on a device: the thing that is timed and chosen."""

    device: str
    kernel: str
    version: int
    parameters: dict[str, bool | int | float | str] = field(hash=False)
    seconds: float | None
    samples: int
    standing: str
    """`reference`, `proven`, `unproven` or `rejected`."""
    rejection: str | None

    def __str__(self) -> str:
        version = [f"v{self.version}"] if self.version > 1 else []
        values = (f"{name}={value}" for name, value in self.parameters.items())
        return " ".join([self.kernel, *version, *values])


@dataclass(frozen=True, repr=False)
class Selection:
    """Which candidate serves a problem, and why. It shows as a table."""

    chosen: Candidate
    alternatives: tuple[Candidate, ...]
    """The fastest first."""
    reason: str
    """A word for programs, such as `fastest`."""
    why: str
    """The reason as a sentence."""
    confidence: float
    searching: bool

    def __repr__(self) -> str:
        return f"{self._title()}\n{table([_COLUMNS, *self._rows()])}"

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        # The classes keep a notebook from typesetting a name with dollar signs.
        return (
            '<table class="tex2jax_ignore mathjax_ignore">'
            f"<caption>{escape(self._title())}</caption><thead>{line('th', _COLUMNS)}</thead>"
            f"<tbody>{''.join(line('td', row) for row in self._rows())}</tbody></table>"
        )

    def _title(self) -> str:
        search = ", still searching" if self.searching else ""
        return f"{self.chosen} on {self.chosen.device}: {self.why}{search}"

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (
                str(each),
                each.device,
                microseconds(each.seconds),
                str(each.samples),
                each.standing + (f": {each.rejection}" if each.rejection else ""),
            )
            for each in (self.chosen, *self.alternatives)
        ]


def table(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.2f} µs"


def read_selection(text: str) -> Selection:
    return to_selection(*json.loads(text))


def to_selection(report: dict[str, Any], why: str) -> Selection:
    return Selection(
        chosen=_candidate(report["chosen"]),
        alternatives=tuple(map(_candidate, report["alternatives"])),
        reason=report["reason"],
        why=why,
        confidence=report["confidence"],
        searching=report["searching"],
    )


def _candidate(report: dict[str, Any]) -> Candidate:
    standing = report["standing"]
    rejection = standing["rejected"] if isinstance(standing, dict) else None
    return Candidate(
        device=report["device"],
        kernel=report["kernel"],
        version=report["version"],
        parameters=report["parameters"],
        seconds=report["seconds"],
        samples=report["samples"],
        standing=standing if rejection is None else "rejected",
        rejection=rejection,
    )
