"""What has been learned, apart from any runtime."""

import json
from typing import Any

from . import _native
from ._settings import StrPath


class Profile:
    """The times, choices and proofs in a profile file. It can be pickled."""

    def __init__(self, path: StrPath | None = None) -> None:
        """Reads a file. With none, or one that is missing, it is empty."""
        self._text = _native.read_profile(path)

    def merge(self, other: "Profile") -> None:
        """Takes in all that another has. Where both have timed a candidate, later times stay."""
        if not isinstance(other, Profile):
            raise TypeError(f"merge takes a Profile, not {type(other).__name__}")
        self._text = _native.merge_profiles(self._text, other._text)

    def save(self, path: StrPath) -> None:
        """Adds it to a file, in turn with whatever else uses that. What the file has stays."""
        _native.save_profile(self._text, path)

    def samples(self) -> list[dict[str, Any]]:
        """A row for each time that a candidate took, ready for `pandas.DataFrame`."""
        entries, _ = self._summary()
        return [
            {
                "device": entry["device"],
                "operation": entry["operation"],
                "problem": entry["problem"],
                "kernel": candidate["kernel"],
                "parameters": " ".join(f"{k}={v}" for k, v in candidate["parameters"].items()),
                "chosen": candidate["chosen"],
                "trusted": candidate["trusted"],
                "rejection": candidate["rejection"],
                "seconds": seconds,
            }
            for entry in entries
            for candidate in entry["candidates"]
            for seconds in candidate["sample_seconds"]
        ]

    def _summary(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        entries, quarantines = json.loads(_native.summarize_profile(self._text))
        return entries, quarantines

    def __repr__(self) -> str:
        return f"<Profile of {len(self._summary()[0])} entries>"
