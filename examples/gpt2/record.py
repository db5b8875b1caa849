"""Writes recorded.json: the greedy tokens and a sample of the logits that transformers gives."""

import json
from pathlib import Path

import torch
import transformers

MODEL = "openai-community/gpt2"
PROMPT = "The fastest way to multiply two matrices is"
TOKENS = 12

# One logit in this many is kept.
STRIDE = 2003


def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL).encode(PROMPT)
    tokens: list[int] = []
    logits: list[list[float]] = []
    for _ in range(TOKENS):
        with torch.no_grad():
            last = model(torch.tensor([prompt + tokens])).logits[0, -1]
        tokens.append(int(last.argmax()))
        logits.append([round(logit, 4) for logit in last[::STRIDE].tolist()])
    record = {
        "transformers": transformers.__version__,
        "text": PROMPT,
        "prompt": prompt,
        "tokens": tokens,
        "stride": STRIDE,
        "logits": logits,
    }
    Path(__file__).with_name("recorded.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
