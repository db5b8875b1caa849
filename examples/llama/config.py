"""What config.json says of a model. A key that is missing has transformers' default."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from files import Files, InputError, errors_at

# The widest head that `causal_attention` takes.
MAX_HEAD_DIM = 256

# Any other value would make the model compute something else.
SUPPORTED: dict[str, list[Any]] = {
    "model_type": ["llama"],
    "architectures": [["LlamaForCausalLM"], ["LLaMAForCausalLM"]],
    "hidden_act": ["silu", "swish"],
    "rope_interleaved": [False],
}


class Config:
    def __init__(self, keys: dict[str, Any]) -> None:
        with errors_at("config.json"):
            check_supported(keys)
            self.vocab = size(keys, "vocab_size", 32_000)
            self.width = size(keys, "hidden_size", 4096)
            self.mlp_width = size(keys, "intermediate_size", 11_008)
            self.layers = size(keys, "num_hidden_layers", 32)
            self.heads = size(keys, "num_attention_heads", 32)
            self.kv_heads = size(keys, "num_key_value_heads", self.heads)
            self.head_dim = size(keys, "head_dim", self.width // self.heads)
            self.context = size(keys, "max_position_embeddings", 2048)
            self.eps: float = get(keys, "rms_norm_eps", 1e-6, int, float)
            self.is_tied: bool = get(keys, "tie_word_embeddings", False, bool)
            self.has_attention_bias: bool = get(keys, "attention_bias", False, bool)
            self.has_mlp_bias: bool = get(keys, "mlp_bias", False, bool)
            if self.heads % self.kv_heads:
                raise InputError(
                    f"{self.heads} heads cannot share {self.kv_heads} heads of keys evenly"
                )
            if self.head_dim % 2 or self.head_dim > MAX_HEAD_DIM:
                raise InputError(
                    f"`head_dim` is {self.head_dim}, but must be even, and from 2 to {MAX_HEAD_DIM}"
                )
            self.frequencies = frequencies(keys, self.head_dim // 2, self.context)

    def check_prompt(self, prompt: list[int], count: int) -> int:
        """The length of the prompt with `count` tokens more, if the model can take that."""
        if not prompt:
            raise InputError("the prompt has no tokens")
        if max(prompt) >= self.vocab:
            raise InputError(f"the prompt has token {max(prompt)}, but the model only {self.vocab}")
        if len(prompt) + count > self.context:
            raise InputError(
                f"the prompt's {len(prompt)} tokens and --tokens {count} "
                f"exceed the model's context of {self.context}"
            )
        return len(prompt) + count


def check_supported(keys: dict[str, Any]) -> None:
    if keys.get("model_type") is None:
        raise InputError("`model_type` is missing")
    for key, values in SUPPORTED.items():
        if keys.get(key) not in [None, *values]:
            given, wanted = json.dumps(keys[key]), json.dumps(values[0])
            raise InputError(f"`{key}` is {given}, but only {wanted} is supported")
    if keys.get("quantization_config") is not None:
        raise InputError(
            "weights that are stored quantised are not supported; pass --q4 with the original model"
        )


def frequencies(keys: dict[str, Any], pairs: int, context: int) -> NDArray[np.float32]:
    """By how many radians each pair of a head turns from one position to the next."""
    # transformers 4 writes `rope_scaling` with `rope_theta` beside it, and 5 `rope_parameters`.
    rope = get(keys, "rope_scaling", {}, dict) or get(keys, "rope_parameters", {}, dict)

    def number(key: str, default: float = 0) -> float:
        value: float = get(rope, key, get(keys, key, default, int, float), int, float)
        if not value > 0:
            raise InputError(f"rope needs a `{key}` above 0")
        return value

    if number("partial_rotary_factor", 1) != 1:
        raise InputError("a `partial_rotary_factor` other than 1 is not supported")
    plain = number("rope_theta", 10_000) ** (-np.arange(pairs) / pairs)
    match get(rope, "rope_type", get(rope, "type", "default", str), str):
        case "default":
            scaled = plain
        case "linear":
            scaled = plain / number("factor")
        # Pairs that turned few times over the original context are slowed by the factor, those
        # that turned many times are kept, and those between are blended.
        case "llama3":
            few, many = number("low_freq_factor"), number("high_freq_factor")
            if many < few:
                raise InputError("`high_freq_factor` is below `low_freq_factor`")
            turns = number("original_max_position_embeddings", context) * plain / (2 * np.pi)
            kept = np.interp(turns, [few, many], [0, 1])
            scaled = plain * (kept + (1 - kept) / number("factor"))
        case other:
            raise InputError(
                f"the rope type `{other}` is not supported, only default, linear and llama3"
            )
    return np.asarray(scaled, np.float32)


def end_tokens(files: Files) -> list[int]:
    """The tokens that end a text. Those of generation_config.json come before config.json's."""
    for file in ["generation_config.json", "config.json"]:
        if files.find(file) and (given := files.json(file).get("eos_token_id")) is not None:
            ends = given if isinstance(given, list) else [given]
            if any(type(end) is not int for end in ends):
                raise InputError(f"{file}: `eos_token_id` cannot be {json.dumps(given)}")
            return ends
    return []


def get(keys: dict[str, Any], key: str, default: Any, *types: type) -> Any:
    if (value := keys.get(key)) is None:
        return default
    if type(value) not in types:
        raise InputError(f"`{key}` cannot be {json.dumps(value)}")
    return value


def size(keys: dict[str, Any], key: str, default: int) -> int:
    value: int = get(keys, key, default, int)
    if value < 1:
        raise InputError(f"`{key}` cannot be {value}")
    return value
