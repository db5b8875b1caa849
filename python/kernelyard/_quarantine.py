"""A kernel that was found wrong, and the jobs that it served."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Quarantine:
    """A variant that disagreed with a reference, and so may serve no shape on its device."""

    candidate: str
    """The variant, as `operation/kernel` and its parameters."""
    device: str
    evidence: str
    """The data, the shape and the first element that was wrong."""
    jobs: int
    """How many jobs it has served in this runtime."""
    job_ids: tuple[range, ...]
    """Ranges with each `Job.id` that it served. Past hundreds of ranges, they cover others too."""


def read_quarantines(text: str) -> list[Quarantine]:
    return [
        Quarantine(
            candidate=report["candidate"],
            device=report["device"],
            evidence=report["evidence"],
            jobs=report["jobs"],
            job_ids=tuple(range(ids["start"], ids["end"] + 1) for ids in report["job_ids"]),
        )
        for report in json.loads(text)
    ]
