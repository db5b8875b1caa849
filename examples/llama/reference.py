"""The models of transformers that the example is held to."""

from typing import Any

import seeded
import torch
import transformers


def seeded_model(config: dict[str, Any], seed: int) -> Any:
    """In f32, with the weights that --random-weights gives, and no end token."""
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**{**config, "eos_token_id": None}), dtype=torch.float32
    )
    for name, parameter in model.named_parameters():
        parameter.data.copy_(torch.from_numpy(seeded.values(seed, name, tuple(parameter.shape))))
    return model.eval()
