"""Writes recorded.json: the greedy tokens and a sample of the logits that transformers gives."""

import copy
import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from reference import seeded_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
SEED = 5

BASE = {"model_type": "llama", "vocab_size": 301, "num_hidden_layers": 2}

# Each with the type that the tests store it in, and its number of files.
TINY: list[tuple[str, int, dict[str, Any]]] = [
    ("F32", 1, {"hidden_size": 36, "intermediate_size": 50, "num_attention_heads": 3}),
    (
        "F16",
        3,
        {
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 24,
            "attention_bias": True,
            "mlp_bias": True,
            "rms_norm_eps": 1e-3,
            "rope_theta": 500.0,
            "rope_scaling": {"type": "linear", "factor": 4.0},
        },
    ),
    (
        "BF16",
        2,
        {
            "hidden_size": 96,
            "intermediate_size": 72,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "attention_bias": True,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 2000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
]


def run(model: Any, prompt: list[int], count: int, stride: int) -> dict[str, Any]:
    tokens: list[int] = []
    for _ in range(count):
        last = model(torch.tensor([prompt + tokens])).logits[0, -1]
        tokens.append(int(last.argmax()))
    logits = [round(logit, 5) for logit in last[::stride].tolist()]
    return {"prompt": prompt, "tokens": tokens, "stride": stride, "logits": logits}


def round_to_4_bits(model: Any) -> None:
    """Gives each product new weights, so that a tied embedding keeps its own."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.reshape(-1, math.gcd(layer.in_features, 32))
            low, high = groups.aminmax(dim=1, keepdim=True)
            scales = (torch.where(high > -low, high, low) / -8).bfloat16().float()
            rounded = ((groups / scales + 8.5).floor().clamp(0, 15) - 8) * scales
            layer.weight = torch.nn.Parameter(rounded.reshape(layer.weight.shape))


def tiny(dtype: str, shards: int, config: dict[str, Any]) -> dict[str, Any]:
    model, prompt = seeded_model(copy.deepcopy(config), SEED), list(b"Seven, ")
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    record = {"config": config, "dtype": dtype, "shards": shards, "shapes": shapes}
    exact = run(model, prompt, 19, 11)
    round_to_4_bits(model)
    return {**record, "exact": exact, "quantized": run(model, prompt, 5, 11)}


def main() -> None:
    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    real = run(model, tokenizer.encode(PROMPT), 3, 1009)
    round_to_4_bits(model)
    record = {
        "transformers": transformers.__version__,
        "text": PROMPT,
        "continued": tokenizer.decode(real["prompt"] + real["tokens"]),
        "real": real,
        "real_quantized": run(model, real["prompt"], 1, 1009),
        "seed": SEED,
        "tiny": [tiny(dtype, shards, BASE | config) for dtype, shards, config in TINY],
    }
    Path(__file__).with_name("recorded.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
