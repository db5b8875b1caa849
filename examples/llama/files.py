"""A model's files, from Hugging Face or from a folder."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (It gives NumPy the type that safetensors reads BF16 as.)
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


class InputError(Exception):
    """A model or a prompt that cannot be used."""


@contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Says where an error is. The libraries that read files raise errors of many types."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{place}: {error}") from error


class Files:
    """A file on Hugging Face is downloaded when it is first needed, into the cache in `HF_HOME`."""

    def __init__(self, model: str) -> None:
        self.model, self.is_folder = model, Path(model).is_dir()
        if not self.is_folder and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII):
            raise InputError(f"`{model}` is neither a folder nor OWNER/NAME on Hugging Face")

    def find(self, file: str) -> Path | None:
        """Where a file is, if the model has it."""
        if self.is_folder:
            path = Path(self.model, file)
            return path if path.exists() else None
        with errors_at(f"{self.model} is not a folder, and its {file} cannot be downloaded"):
            try:
                return Path(hf_hub_download(self.model, file))
            except RemoteEntryNotFoundError:
                return None

    def path(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise InputError(f"{self.model} has no {file}")

    def json(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        with errors_at(path):
            return dict(json.loads(path.read_bytes()))

    def tokenizer(self) -> Tokenizer:
        # Some files keep these from training, and they would change the prompt.
        keys = self.json("tokenizer.json") | {"padding": None, "truncation": None}
        with errors_at("tokenizer.json"):
            tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(keys))
            return tokenizer


class Checkpoint:
    """Weights in one safetensors file or several, read a tensor at a time."""

    def __init__(self, files: Files) -> None:
        self.entries: dict[str, tuple[Path, Any]] = {}
        for path in shards(files):
            with errors_at(path):
                shard: Any = safe_open(path, "numpy")
            self.entries |= dict.fromkeys(shard.keys(), (path, shard))

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if name not in self.entries:
            raise InputError(f"the weights lack `{name}`")
        path, shard = self.entries[name]
        with errors_at(f"{path}: `{name}`"):
            if (dtype := shard.get_slice(name).get_dtype()) not in ("F32", "F16", "BF16"):
                raise InputError(f"it is {dtype}, and not F32, F16 or BF16")
            values: NDArray[Any] = shard.get_tensor(name)
            if values.shape != shape:
                raise InputError(f"its shape is {values.shape}, but config.json gives {shape}")
            return values


def shards(files: Files) -> list[Path]:
    try:
        return [files.path(WHOLE)]
    except InputError as missing:
        try:
            index = files.json(INDEX)
        except InputError as error:
            raise InputError(f"{missing}, and {error}") from error
    with errors_at(INDEX):
        names = sorted(set(index["weight_map"].values()))
        for name in names:
            if Path(name).name != name:
                raise InputError(f"`{name}` is not a file beside it")
    return [files.path(name) for name in names]
