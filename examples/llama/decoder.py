"""Greedy decoding. The prompt is one batch of plain jobs, and each later token a graph's replay."""

from collections.abc import Iterator

import numpy as np
from model import Llama

import kernelyard as ky

# The most tokens that are submitted before any is read, so that the device seldom waits.
AHEAD = 64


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
        made = 0
        while made < count:
            # Few at first, so that the text starts at once, and a short one wastes few steps.
            start = len(prompt) + made
            stop = start + min(max(3 * made, 1), AHEAD, count - made)
            for position in range(start, stop):
                if position == len(prompt):
                    self.advance(0, position)
                else:
                    self.step(position - 1)
            made += stop - start
            for token in self.text[start:stop].numpy().tolist():
                if token in ends:
                    return
                yield token
