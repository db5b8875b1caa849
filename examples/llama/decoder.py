"""Greedy decoding. The prompt is one batch of plain jobs, and each later token a graph's replay."""

from collections.abc import Iterator

import numpy as np
from model import Llama

import kernelyard as ky

# The most tokens that are read at once.
BURST = 16


class Decoder:
    """A decoder for texts of up to `length` tokens."""

    def __init__(self, rt: ky.Runtime, model: Llama, length: int) -> None:
        self.rt, self.model = rt, model
        # The text's tokens. They stay on the device, where each step finds the one before.
        self.text = rt.zeros(max(length, 2), np.uint32)
        # Recorded once, and replayed at every `past`.
        self.step = rt.graph(self.advance)

    def advance(self, past: int, count: int = 1) -> None:
        """Takes in `count` of the text's tokens after the first `past`, and writes the next."""
        end = past + count
        logits = self.model.forward(self.text[past:end], past)
        self.rt.submit("argmax_rows", x=logits, out=self.text[end : end + 1])

    def generate(self, prompt: list[int], count: int, ends: list[int]) -> Iterator[int]:
        """The next `count` tokens, or those before the first of `ends`."""
        self.text[: len(prompt)].write(np.array(prompt, np.uint32))
        start, length = len(prompt), len(prompt) + count
        # The next burst is submitted before one is read, so the device never waits for the host.
        following = self.burst(len(prompt), start, length)
        while (burst := following) is not None:
            start += burst.shape[0]
            following = self.burst(len(prompt), start, length)
            for token in burst.numpy().tolist():
                if token in ends:
                    return
                yield token

    def burst(self, prompt: int, start: int, length: int) -> ky.Tensor | None:
        """Submits the steps of some tokens from `start` on, unless the text ends there.

        Returns a copy of those tokens, which can be read while later steps run.
        """
        if start == length:
            return None
        # Few at first, so that the text starts at once, and a short one wastes few steps.
        stop = min(length, start + min(max(start - prompt, 1), BURST))
        for position in range(start, stop):
            if position == prompt and prompt > 1:
                self.advance(0, prompt)
            else:
                self.step(position - 1)
        copy: ky.Tensor = self.rt.call("copy", x=self.text[start:stop])
        return copy
