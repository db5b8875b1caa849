"""Holds the Python example to the same record of transformers as tests.rs holds the Rust one."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import seeded
from decoder import Decoder
from ml_dtypes import bfloat16
from model import Llama
from safetensors.numpy import save_file
from text import stream_text
from tokenizers import Tokenizer
from weights import Precision, load_weights

import kernelyard as ky
from config import Config, end_tokens
from files import Files, InputError

HERE = Path(__file__).parent
RECORD = json.loads((HERE / "recorded.json").read_text())
F32 = Precision(f32=True, q4=False)


@pytest.fixture(scope="module")
def rt() -> Iterator[ky.Runtime]:
    with ky.Runtime(devices=["cpu"], profile=None) as runtime:
        yield runtime


def save(tiny: dict[str, Any], folder: Path) -> Files:
    dtype = {"F32": np.float32, "F16": np.float16, "BF16": bfloat16}[tiny["dtype"]]
    shapes, shards = tiny["shapes"], tiny["shards"]
    index: dict[str, str] = {}
    for shard in range(shards):
        file = "model.safetensors" if shards == 1 else f"model-{shard}.safetensors"
        names = list(shapes)[shard::shards]
        tensors = {name: seeded.values(RECORD["seed"], name, shapes[name]) for name in names}
        save_file({name: values.astype(dtype) for name, values in tensors.items()}, folder / file)
        index |= dict.fromkeys(names, file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(tiny["config"]))
    return Files(str(folder))


def load(rt: ky.Runtime, files: Files, precision: Precision) -> Decoder:
    config = Config(files.json("config.json"))
    return Decoder(rt, Llama(rt, config, load_weights(rt, config, precision, files), 32), 32)


def example(cache: Path, *flags: str) -> subprocess.CompletedProcess[str]:
    """Runs it with a profile of its own, and the user's cache of models."""
    models = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")
    env = {"HF_HOME": str(models), **os.environ, "XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, str(HERE / "main.py"), "--device=cpu", *flags]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


def test_smollm2_gives_the_text_of_transformers_in_f32(tmp_path: Path) -> None:
    count = len(RECORD["real"]["tokens"])
    run = example(tmp_path, "--f32", f"--prompt={RECORD['text']}", f"--tokens={count}")
    assert run.stdout == RECORD["continued"] + "\n", run.stderr


def test_random_weights_give_the_tokens_of_transformers_in_every_round(tmp_path: Path) -> None:
    tiny = RECORD["tiny"][2]
    (tmp_path / "config.json").write_text(json.dumps(tiny["config"]))
    prompt, tokens = bytes(tiny["exact"]["prompt"]).decode(), tiny["exact"]["tokens"]
    flags = [f"--model={tmp_path}", f"--random-weights={RECORD['seed']}", "--repeat=2", "--f32"]
    run = example(tmp_path, *flags, f"--prompt={prompt}", f"--tokens={len(tokens)}", "--explain")
    assert run.stdout == f"{tokens}\n", run.stderr
    assert run.stderr.count("tokens/s") == 2 and "differ" not in run.stderr
    assert re.search(r"causal_attention.* cpu ", run.stderr)


@pytest.mark.parametrize("q4", [False, True])
@pytest.mark.parametrize("f32", [False, True])
@pytest.mark.parametrize("tiny", RECORD["tiny"], ids=lambda tiny: str(tiny["dtype"]))
def test_every_variant_of_the_architecture_agrees_with_transformers(
    rt: ky.Runtime, tmp_path: Path, tiny: dict[str, Any], f32: bool, q4: bool
) -> None:
    decoder = load(rt, save(tiny, tmp_path), Precision(f32, q4))
    run = tiny["quantized" if q4 else "exact"]
    if f32:
        assert list(decoder.generate(run["prompt"], len(run["tokens"]), [])) == run["tokens"]
    text = rt.tensor(np.array(run["prompt"] + run["tokens"][:-1], np.uint32))
    logits = decoder.model.forward(text, 0).numpy()[0, :: run["stride"]].astype(np.float64)
    error = np.linalg.norm(logits - run["logits"]) / np.linalg.norm(run["logits"])
    assert error < (1e-4 if f32 else 0.05)


def test_the_text_stops_before_the_first_end_token(rt: ky.Runtime, tmp_path: Path) -> None:
    files, run = save(RECORD["tiny"][0], tmp_path), RECORD["tiny"][0]["exact"]
    decoder, tokens = load(rt, files, F32), run["tokens"]
    for file, ends, length in [
        ("config.json", tokens[5], 5),
        ("generation_config.json", [tokens[7], tokens[6]], 6),
    ]:
        (tmp_path / file).write_text(json.dumps({"eos_token_id": ends}))
        assert list(decoder.generate(run["prompt"], 19, end_tokens(files))) == tokens[:length]


def test_a_character_that_is_split_over_tokens_is_shown_once_it_is_whole() -> None:
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    keys = {"decoder": {"type": "ByteFallback"}, "model": model}
    tokenizer = Tokenizer.from_str(json.dumps(keys))
    assert list(stream_text(tokenizer, [97], "é🦀b".encode())) == ["é", "🦀", "b", ""]
    assert list(stream_text(tokenizer, [], "é".encode()[:1])) == ["\N{REPLACEMENT CHARACTER}"]


@pytest.mark.parametrize(("keys", "message"), json.loads((HERE / "refused.json").read_text()))
def test_what_is_not_supported_is_refused_by_name(keys: dict[str, Any], message: str) -> None:
    with pytest.raises(InputError, match=f"config.json: .*{re.escape(message)}"):
        Config({"model_type": "llama"} | keys)


def test_a_bad_prompt_or_folder_gets_a_message_that_names_the_cause(
    rt: ky.Runtime, tmp_path: Path
) -> None:
    files, config = save(RECORD["tiny"][1], tmp_path), Config(RECORD["tiny"][1]["config"])
    run = example(tmp_path, f"--model={tmp_path}", "--prompt=")
    assert (run.returncode, run.stderr) == (1, "error: the prompt is empty\n")
    with pytest.raises(InputError, match="exceed the model's context"):
        config.check_prompt([1, 2], config.context - 1)
    with pytest.raises(InputError, match="has no tokenizer.json"):
        files.tokenizer()
    (tmp_path / "model-1.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="model-1.safetensors: "):
        load(rt, files, F32)
    for file, message in [
        ("model-1.safetensors", "has no model-1.safetensors"),
        ("model.safetensors.index.json", "has no model.safetensors, and"),
        ("config.json", "has no config.json"),
    ]:
        (tmp_path / file).unlink()
        with pytest.raises(InputError, match=message):
            load(rt, files, F32)
