"""Uploads and downloads of 256 MiB from Python, beside torch on CUDA.

    python3 benches/host_copies.py [cuda0|gpu0]

Both sides upload from an ordinary array, and download into a new one. It needs the package
installed.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch

import kernelyard as ky

ROUNDS = 9
ELEMENTS = 64 << 20

Copy = Callable[[], float]
"""Makes one copy, and gives the last element that arrived."""


def compare(name: str, wanted: float, ours: Copy, theirs: Copy) -> None:
    times: dict[Copy, list[float]] = {ours: [], theirs: []}
    for copy in [ours, theirs] * ROUNDS:
        started = time.perf_counter()
        last = copy()
        times[copy].append(time.perf_counter() - started)
        if last != wanted:
            raise SystemExit(f"the {name} gave {last}, not {wanted}")
    own, peer = (4e-9 * ELEMENTS / median(each) for each in times.values())
    print(f"{name:<8} {own:5.1f} GB/s, torch {peer:5.1f} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", nargs="?", default="cuda0")
    device = parser.parse_args().device
    values = np.random.default_rng(0).random(ELEMENTS, np.float32)

    with ky.Runtime(devices=device, profile=None, mode="frozen") as rt:
        own, peer = rt.zeros(ELEMENTS), torch.zeros(ELEMENTS, device="cuda")
        # A job that writes the tensor needs it on the device, and leaves the only copy there.
        touch = rt.prepare("fill", out=own[:1], value=0)
        touch.submit()

        def upload() -> float:
            own.write(values)
            touch.submit()
            return float(own[-1:].numpy()[0])

        def download() -> float:
            touch.submit()
            return float(own.numpy()[-1])

        source, wanted = torch.from_numpy(values), float(values[-1])
        compare("upload", wanted, upload, lambda: float(peer.copy_(source)[-1]))
        compare("download", wanted, download, lambda: float(peer.cpu()[-1]))


if __name__ == "__main__":
    main()
