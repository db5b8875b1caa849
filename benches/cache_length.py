"""A decoding step whose cache's length never repeats, beside the same step at one length.

python3 benches/cache_length.py cuda0
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import kernelyard as ky

EXAMPLE = Path(__file__).resolve().parent.parent / "examples/llama"
sys.path.append(str(EXAMPLE))
from decoder import Decoder  # noqa: E402
from model import Llama  # noqa: E402
from weights import Precision, random_weights  # noqa: E402

from config import Config  # noqa: E402
from files import Files  # noqa: E402

LENGTHS = range(1024, 1280)
ROUNDS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device")
    parser.add_argument("--seconds", type=float, default=8, help="to learn, at the one length")
    args = parser.parse_args()

    with ky.Runtime(devices=[args.device], profile=None) as rt:
        config = Config(Files(str(EXAMPLE / "shapes/smollm2-135m")).json("config.json"))
        weights, room = random_weights(rt, config, Precision(False, False), 1), LENGTHS.stop + 1
        decoder = Decoder(rt, Llama(rt, config, weights, room), room)

        def speed(lengths: Sequence[int]) -> float:
            started = time.perf_counter()
            for past in lengths:
                decoder.step(past)
            decoder.text.numpy()
            return len(lengths) / (time.perf_counter() - started)

        fixed = [LENGTHS[len(LENGTHS) // 2]] * (len(LENGTHS) // ROUNDS)
        end = time.perf_counter() + args.seconds
        while time.perf_counter() < end:
            speed(fixed)
        pairs = [(speed(fixed), speed(LENGTHS[turn::ROUNDS])) for turn in range(ROUNDS)]
    same, new = (median(speeds) for speeds in zip(*pairs, strict=True))
    print(f"One length: {same:.0f} tokens/s. New lengths: {new:.0f}, or {new / same:.2f}×")


if __name__ == "__main__":
    main()
