"""Checks that machines can share a profile in a folder, such as one on NFS.

    python3 scripts/check_nfs.py /shared/folder --on "ssh ann@one" --on "ssh bob@two"

Each `--on` is a command that runs another on some machine, as some user. There, `python3` must have
kernelyard, and this script and the folder must have the same paths as here. The machines need the
same kind of CPU, since only then do they learn from each other. With no `--on`, all runs here.

It works in a new folder inside the given one, which it removes if every check passes.
"""

import argparse
import itertools
import json
import logging
import os
import random
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelyard as ky

DEFAULT, OLD_DEFAULT, NAMED = "kernelyard/profile.db", "kernelyard/profile.json", "named.json"
SAVES, OLD_SHAPES, NEWS_SECONDS = 3, 1000, 30
UNLUCKY, FAULT = 13, "a planted fault"

Array = NDArray[np.float32]


class Failure(Exception):
    pass


def slow_double(x: Array) -> Array:
    time.sleep(0.02)
    return x + x


def double(x: Array) -> Array:
    if x[0] == UNLUCKY:
        raise ValueError(FAULT)
    return x + x


def share(path: Path, mask: int) -> None:
    """Gives a file its folder's group, and those of its permissions that are in the mask."""
    folder = path.parent.stat()
    with suppress(PermissionError):
        os.chown(path, -1, folder.st_gid)
    path.chmod(folder.st_mode & mask)


class Worker:
    """What a process on one of the machines can be told to do."""

    def make_folder(self, path: str) -> None:
        Path(path).mkdir()
        share(Path(path), 0o2777)

    def remove_folder(self, path: str) -> None:
        shutil.rmtree(path, ignore_errors=True)

    def start(self, path: str, is_frozen: bool = False) -> None:
        settings: dict[str, Any] = {"mode": "frozen"} if is_frozen else {}
        if path.endswith(DEFAULT):
            os.environ["XDG_CACHE_HOME"] = path.removesuffix(DEFAULT)
        else:
            settings["profile"] = path
        self.rt = ky.Runtime(devices=["cpu"], threads=1, **settings)
        self.double = ky.operation(slow_double, runtime=self.rt)
        self.double.candidate(double)

    def close(self) -> None:
        self.rt.close()

    def save(self, sizes: Iterable[int]) -> None:
        for n in sizes:
            self.rt.tune("relu", 0.01, n=n)
            while not self.rt.explain("relu", n=n).chosen.samples:
                self.rt.tune("relu", 0.1, n=n)
            self.rt.save_profile()

    def stored(self, path: str) -> list[str]:
        """The problems in a profile. It fails if that is damaged."""
        problems = {sample.problem for sample in ky.Profile(path).samples()}
        if problems and path.endswith(DEFAULT):
            with closing(sqlite3.connect(path, timeout=20)) as database:
                [answer] = database.execute("PRAGMA integrity_check").fetchone()
            if answer != "ok":
                raise Failure(answer)
        return list(problems)

    def find_winner(self) -> None:
        self.double.tune(np.ones(8, np.float32))
        self.rt.save_profile()

    def quarantine_winner(self) -> None:
        self.double(np.full(8, UNLUCKY, np.float32))
        self.wait_for_choice("reference")
        self.rt.save_profile()

    def wait_for_choice(self, standing: str) -> float:
        x, started = np.ones(8, np.float32), time.monotonic()
        self.double(x)
        while self.double.explain(x).chosen.standing != standing:
            if time.monotonic() - started > NEWS_SECONDS:
                raise Failure(f"the choice is not `{standing}` after {NEWS_SECONDS} s")
            time.sleep(0.05)
            self.double(x)
        return time.monotonic() - started

    def write_old_profile(self, path: str) -> None:
        candidate = {"kernel": "k", "parameters": {}, "identity": 1, "nanoseconds": [1000]}
        entry = {"guess": 1e-5, "updated": 1, "balance": 0.0, "candidates": [candidate]}
        shapes = {f"relu n={n}": entry | {"extents": [n]} for n in range(OLD_SHAPES)}
        device = {"families": {"relu T=f32": {"operation": "relu", "shapes": shapes}}}
        Path(path).write_text(json.dumps({"format": 1, "devices": {"old": device}}))
        share(Path(path), 0o666)

    def save_until_killed(self, path: str, first: int, seconds: float, saves: int) -> list[int]:
        """Kills a child that long after it has made that many saves. Gives the sizes it saved."""
        reader, writer = os.pipe()
        child = os.fork()
        if child == 0:
            try:
                self.start(path)
                for n in itertools.count(first):
                    self.save([n])
                    os.write(writer, b"%d\n" % n)
            except Exception as error:
                print(error, file=sys.stderr, flush=True)
            finally:
                os._exit(1)
        os.close(writer)
        with open(reader) as pipe:
            lines = [pipe.readline() for _ in range(saves)]
            time.sleep(seconds)
            os.kill(child, signal.SIGKILL)
            if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
                raise Failure("a process failed before it was killed")
            return [int(line) for line in [*lines, *pipe]]


def serve() -> None:
    warnings.simplefilter("ignore", ky.QuarantineWarning)
    logging.getLogger("kernelyard").addFilter(lambda it: FAULT not in it.getMessage())
    worker = Worker()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"value": getattr(worker, method)(*arguments)}
        except Exception as error:
            answer = {"error": f"{method}: {error}"}
        print(json.dumps(answer), flush=True)


class Crowd:
    """The workers. Neighbours are on different machines. They are told what to do through pipes,
    since signals in the folder would refresh the very caches that are under test."""

    def __init__(self, launchers: list[str], size: int) -> None:
        command, pipe = ["python3", str(Path(__file__).resolve()), "--serve"], subprocess.PIPE
        self.size, self.machines = size, len(launchers)
        # A process that has had a runtime cannot fork, so two more are kept for that.
        self.killers = size, size + 1
        self.processes = [
            subprocess.Popen(shlex.split(launcher) + command, stdin=pipe, stdout=pipe, text=True)
            for launcher in itertools.islice(itertools.cycle(launchers), size + 2)
        ]

    def ask(self, orders: dict[int, list[Any]]) -> list[Any]:
        """Has some workers each call a method, all at once."""
        for at, order in orders.items():
            print(json.dumps(order), file=self.processes[at].stdin, flush=True)
        lines = [out.readline() for at in orders if (out := self.processes[at].stdout)]
        if not all(lines):
            sys.exit("A worker has ended.")
        answers = [json.loads(line) for line in lines]
        for answer in answers:
            if "error" in answer:
                raise Failure(answer["error"])
        return [answer["value"] for answer in answers]

    def one(self, at: int, *order: Any) -> Any:
        return self.ask({at: list(order)})[0]

    def all(self, *order: Any) -> None:
        self.ask({at: list(order) for at in range(self.size)})

    def new_profile(self, parent: Path, name: str) -> str:
        folder = parent / uuid.uuid4().hex[:8]
        self.one(0, "make_folder", str(folder))
        if name == DEFAULT:
            self.one(0, "make_folder", str((folder / name).parent))
        return str(folder / name)

    def expect(self, path: str, sizes: Iterable[int]) -> int:
        """Fails unless every machine finds all of these in the profile. Gives their number."""
        expected = {f"relu n={n}" for n in sizes}
        for at in range(self.machines):
            if lost := expected - set(self.one(at, "stored", path)):
                raise Failure(f"{len(lost)} of {len(expected)} shapes are missing from {path}")
        return len(expected)

    def close(self) -> None:
        for process in self.processes:
            process.communicate()


def check_saves(crowd: Crowd, new_profile: Callable[[], str], rounds: int) -> str:
    """All start with no profile, and then save at once."""
    sizes, kept = range(1, 1 + SAVES * crowd.size), 0
    for _ in range(rounds):
        path = new_profile()
        crowd.all("start", path)
        try:
            crowd.ask({at: ["save", [*sizes[at :: crowd.size]]] for at in range(crowd.size)})
        finally:
            crowd.all("close")
        kept += crowd.expect(path, sizes)
    return f"all {kept} shapes are kept"


def check_news(crowd: Crowd, new_profile: Callable[[], str], rounds: int) -> str:
    """A running process takes in another machine's winner, and then its quarantine."""
    winner, quarantine = 0.0, 0.0
    for turn in range(rounds):
        path, teller, hearer = new_profile(), turn % 2, 1 - turn % 2
        crowd.ask({teller: ["start", path], hearer: ["start", path, True]})
        try:
            crowd.one(hearer, "wait_for_choice", "reference")
            crowd.one(teller, "find_winner")
            winner = max(winner, crowd.one(hearer, "wait_for_choice", "proven"))
            crowd.one(teller, "quarantine_winner")
            quarantine = max(quarantine, crowd.one(hearer, "wait_for_choice", "reference"))
        finally:
            crowd.ask({teller: ["close"], hearer: ["close"]})
    return f"a winner arrives within {winner:.1f} s, and a quarantine within {quarantine:.1f} s"


def kill_two(crowd: Crowd, path: str, first: int, seconds: float, saves: int) -> list[int]:
    """Two machines each start a process that keeps saving, and kill it at a random time."""
    orders = {
        at: ["save_until_killed", path, first + 5000 * (at % 2), random.uniform(0, seconds), saves]
        for at in crowd.killers
    }
    return [n for saved in crowd.ask(orders) for n in saved]


def check_kills(crowd: Crowd, new_profile: Callable[[], str], rounds: int) -> str:
    path, saved = new_profile(), []
    for turn in range(4 * rounds):
        saved += kill_two(crowd, path, 1 + 10_000 * turn, seconds=1, saves=1)
        crowd.expect(path, saved)
    return f"all {len(saved)} saved shapes outlive {8 * rounds} kills"


def check_migration(crowd: Crowd, new_profile: Callable[[], str], rounds: int) -> str:
    """The first migration is only timed, so that the kills can fall within the later ones."""
    seconds = 0.0
    for turn in range(1 + 2 * rounds):
        path = new_profile()
        crowd.one(0, "write_old_profile", path.replace(DEFAULT, OLD_DEFAULT))
        saved = kill_two(crowd, path, OLD_SHAPES, seconds, saves=0) if turn else []
        started = time.monotonic()
        crowd.ask({at: ["start", path] for at in (0, 1)})
        seconds = seconds or time.monotonic() - started
        crowd.ask({at: ["close"] for at in (0, 1)})
        crowd.expect(path, [*range(OLD_SHAPES), *saved])
    return f"all {OLD_SHAPES} old shapes outlive {4 * rounds} kills"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--on", action="append", metavar="COMMAND")
    parser.add_argument("--processes", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    launchers = arguments.on or [""]
    folder = arguments.folder.absolute() / f"kernelyard-check-{uuid.uuid4().hex[:8]}"
    checks = [*itertools.product([DEFAULT, NAMED], [check_saves, check_news, check_kills])]
    has_failed = False
    with closing(Crowd(launchers, max(arguments.processes, len(launchers), 2))) as crowd:
        try:
            crowd.one(0, "make_folder", str(folder))
        except Failure as failure:
            sys.exit(str(failure))
        for name, check in [*checks, (DEFAULT, check_migration)]:
            try:
                outcome = check(crowd, partial(crowd.new_profile, folder, name), arguments.rounds)
            except Failure as failure:
                outcome, has_failed = f"FAILED: {failure}", True
            print(
                f"{Path(name).name}, {check.__name__.removeprefix('check_')}: {outcome}", flush=True
            )
        if has_failed:
            sys.exit(f"The files are in {folder}.")
        for at in [*range(crowd.machines), 0]:
            crowd.one(at, "remove_folder", str(folder))


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
