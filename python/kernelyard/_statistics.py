"""What has served, and what learning has cost and saved."""

import json

from ._record import Record


class ChoiceCount(Record):
    """How many jobs one candidate has served, at any shape."""

    __slots__ = ()

    candidate: str
    """The variant, as `operation/kernel` and its parameters."""
    device: str
    jobs: int


class Statistics(Record):
    """Totals since the runtime started. The device times leave out `tune`."""

    __slots__ = ()

    choices: list[ChoiceCount]
    """The most used candidate first."""
    serving_seconds: float
    """Device time in jobs."""
    learning_seconds: float
    """Device time in trials and audits."""
    saved_seconds: float
    """How much longer the jobs would have taken in `frozen` mode, before the cost of learning."""
    selector_seconds: float
    """The host's time in modelling, planning and comparing outputs."""
    trials: int
    """Trials that have ended, including proofs and audits."""
    audits: int
    switches: int
    """Changes of the candidate that serves a problem on a device."""
    device_drifts: int
    """Changes of speed that affected a whole device."""
    candidate_drifts: int
    """Changes of speed that affected only the serving candidate."""
    prediction_error: float | None
    """The typical factor between a job's time and its prediction. 1 is exact."""
    new_shape_prediction_error: float | None
    """The same, for first jobs whose time was predicted from other shapes."""
    problems: int
    """How many problems the runtime remembers."""


def read_statistics(text: str) -> Statistics:
    report = json.loads(text)
    return Statistics(report, choices=[ChoiceCount(each) for each in report["choices"]])
