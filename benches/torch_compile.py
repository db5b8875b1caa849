"""Unchanged models through `torch.compile(backend="kernelyard")`, beside each of torch's modes.

pip install "./python[cuda]" torch torchvision transformers
python3 benches/torch_compile.py                # on a GPU: BERT-base, ResNet-50 and SmolLM2 in bf16
python3 benches/torch_compile.py --device cpu   # six pretrained models in f32

On a GPU the weights are random, so that nothing is downloaded. kernelyard starts from an empty
profile, and has its default settings. It serves for `--learn` seconds before it is timed. `pinned`
is tuned first, and serves even if it is slower. The modes take turns, and each time is the median
of its rounds' means. `--lengths` also gives a model lengths that never repeat.
"""

import argparse
import copy
import functools
import gc
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean, median
from typing import Any

import torch
import transformers

import kernelyard as ky
import kernelyard.torch

TORCH_MODES = {
    "aot_eager": {"backend": "aot_eager"},
    "compile": {},
    "reduce-overhead": {"mode": "reduce-overhead"},
    "max-autotune": {"mode": "max-autotune"},
}
PIN = ky.Constraints(operation="torch_graph", kernels=["kernelyard"])
NEW_TOKENS = 32

# torch's threads spin for a while after their last work, and would slow the next mode.
PAUSE_SECONDS = 0.25


@dataclass
class Workload:
    model: Any
    run: Callable[[Any], torch.Tensor]
    steps: int = 1
    """The tokens that a run generates."""


def text(batch: int, length: int, device: str) -> dict[str, torch.Tensor]:
    """The last row is padded."""
    mask = torch.ones(batch, length, dtype=torch.int64, device=device)
    mask[-1, length - length // 5 :] = 0
    ids = torch.randint(1000, 20000, (batch, length), device=device)
    return {"input_ids": ids, "attention_mask": mask}


def forward(model: Any, **inputs: Any) -> Workload:
    return Workload(model, lambda it: it(**inputs)[0])


def generation(model: Any, device: str) -> Workload:
    prompt = torch.randint(1000, 20000, (1, 8), device=device)
    counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    caches: dict[Any, Any] = {}

    def run(it: Any) -> Any:
        # Each copy of the model keeps its cache, since torch's CUDA graphs need it in one place.
        if it not in caches:
            config = it.config
            caches[it] = transformers.StaticCache(config, prompt.shape[1] + NEW_TOKENS)
            heads = config.num_key_value_heads, config.head_dim
            caches[it].early_initialization(1, *heads, it.dtype, it.device)
        caches[it].reset()
        return it.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            past_key_values=caches[it],
            disable_compile=True,
            do_sample=False,
            pad_token_id=0,
            **counts,
        )

    return Workload(model, run, NEW_TOKENS)


def seeded(name: str, device: str) -> Workload:
    if name == "bert-base":
        model = transformers.BertModel(transformers.BertConfig())
        return forward(model, **text(8, 128, device))
    if name == "resnet-50":
        import torchvision

        layout = torch.channels_last
        images = torch.randn(32, 3, 224, 224).to(device, torch.bfloat16, memory_format=layout)
        return Workload(
            torchvision.models.resnet50().to(memory_format=layout), lambda it: it(images)
        )
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return generation(transformers.LlamaForCausalLM(config), device)


def pretrained(name: str, device: str) -> Workload:
    is_causal = name in ("distilgpt2", "smollm2")
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    model = kind.from_pretrained(PRETRAINED[name])
    if name == "smollm2":
        return generation(model, device)
    if name in ("resnet-50", "dinov2-small"):
        return forward(model, pixel_values=torch.randn(1, 3, 224, 224, device=device))
    if name == "t5-small":
        targets = text(2, 16, device)["input_ids"]
        return forward(model, **text(2, 32, device), decoder_input_ids=targets)
    return forward(model, **text(2, 32 if is_causal else 64, device))


SEEDED = ["bert-base", "resnet-50", "smollm2"]
PRETRAINED = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "t5-small": "google-t5/t5-small",
    "resnet-50": "microsoft/resnet-50",
    "dinov2-small": "facebook/dinov2-small",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


class Mode:
    """A copy of a model, whose `forward` is compiled in one way."""

    def __init__(self, name: str, workload: Workload, device: str, **keywords: Any) -> None:
        self.name, self.workload, self.device = name, workload, device
        self.model = copy.deepcopy(workload.model)
        self.times: list[float] = []
        earlier, started = {it.name for it in ky.torch.explain()}, time.perf_counter()
        if name in TORCH_MODES:
            self.model.forward = torch.compile(self.model.forward, **TORCH_MODES[name], **keywords)
        elif name != "eager":
            runtime = ky.Runtime(profile=None, constraints=[PIN] if name == "pinned" else [])
            keywords |= {"backend": ky.torch.backend}
            options = {"runtime": runtime}
            self.model.forward = torch.compile(self.model.forward, options=options, **keywords)
        self.calls: list[float] = []
        """The host's time in each call of the model."""
        self.model.forward = self._clocked(self.model.forward)
        self.time()
        self.first_call = time.perf_counter() - started
        self._graphs = {it.name for it in ky.torch.explain()} - earlier

    def _clocked(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def clocked(*args: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            result = forward(*args, **keywords)
            self.calls.append(time.perf_counter() - started)
            return result

        return clocked

    def time(self, run: Callable[[Any], Any] | None = None) -> float:
        started = time.perf_counter()
        self.result = (run or self.workload.run)(self.model)
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    def graphs(self) -> list[ky.torch.GraphReport]:
        return [it for it in ky.torch.explain() if it.name in self._graphs]

    def share(self) -> float:
        """Of its graphs' arithmetic, the part that kernelyard serves."""
        graphs = self.graphs()
        ours = sum(it.share * it.arithmetic for it in graphs if it.chosen == "kernelyard")
        return ours / max(1, sum(it.arithmetic for it in graphs))

    def learn(self, seconds: float) -> str:
        started, takeover = time.perf_counter(), "never"
        if self.name == "pinned":
            with ky.torch.tuning():
                self.time()
            return f"tuned in {time.perf_counter() - started:.1f} s"
        self.calls.clear()
        # Tracing leaves a full collection due, which would stall some call or other in any mode.
        gc.collect()
        while not self.calls or time.perf_counter() - started < seconds:
            self.time()
            if not self.share():
                takeover = "never"
            elif takeover == "never":
                takeover = f"after {time.perf_counter() - started:.1f} s"
        return f"took over {takeover}; the slowest call took {max(self.calls) * 1e3:.0f} ms"


def compare(workload: Workload, options: argparse.Namespace) -> None:
    modes, notes = [], {}
    for name in ["eager", *options.modes]:
        modes.append(mode := Mode(name, workload, options.device))
        if name in ("kernelyard", "pinned"):
            notes[name] = f"{mode.learn(options.learn)}; {mode.share():.1%} in kernelyard"
    for _ in range(options.rounds):
        for mode in modes:
            time.sleep(PAUSE_SECONDS)
            times, deadline = [mode.time()], time.perf_counter() + options.round_seconds
            while time.perf_counter() < deadline:
                times.append(mode.time())
            mode.times.append(mean(times[1:] or times) / workload.steps)

    expected = modes[0].result.float()
    ours = next((median(it.times) for it in modes if it.name in notes), float("nan"))
    print("| mode | ms | kernelyard over it | first call, s | error | |")
    for mode in modes:
        error = (mode.result.float() - expected).abs().max() / expected.abs().max()
        seconds = median(mode.times)
        cells = f"{seconds * 1e3:.2f} | {seconds / ours:.2f}× | {mode.first_call:.1f} | {error:.0e}"
        print(f"| {mode.name} | {cells} | {notes.get(mode.name, '')} |", flush=True)
        if options.explain:
            print(*mode.graphs(), sep="\n")


def vary_lengths(workload: Workload, batch: int, device: str) -> None:
    """Each length around 128 comes once, and the last 80 count. A copy that is compiled for 128
    alone takes turns.
    """

    def at(length: int) -> Callable[[Any], Any]:
        return forward(None, **text(batch, length, device)).run

    middle = Workload(workload.model, at(128))
    modes = [Mode("pinned", middle, device, dynamic=it) for it in (False, True)]
    for mode in modes:
        mode.learn(0)
    lengths = [it for it in range(28, 229) if it != 128]
    random.Random(0).shuffle(lengths)
    pairs = [(modes[0].time(), modes[1].time(at(it))) for it in lengths][-80:]
    fixed, varied = (sum(it) / len(pairs) * 1e3 for it in zip(*pairs, strict=True))
    print(f"at 128 tokens: {fixed:.2f} ms; at a new length: {varied:.2f} ms, {fixed / varied:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--modes", nargs="*", choices=["kernelyard", "pinned", *TORCH_MODES])
    parser.add_argument("--learn", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--round-seconds", type=float, default=0.3)
    parser.add_argument("--lengths", choices=["bert-base", "minilm"])
    parser.add_argument("--explain", action="store_true")
    options = parser.parse_args()
    is_gpu = options.device == "cuda"
    if options.modes is None:
        options.modes = ["kernelyard", *(TORCH_MODES if is_gpu else ["aot_eager", "pinned"])]

    torch.set_grad_enabled(False)
    torch._dynamo.config.recompile_limit = 64
    # The copies share their code, so one mode's sizes would make the next one's dynamic.
    torch._dynamo.config.automatic_dynamic_shapes = False
    # No mode's first call should pay for loading torch's compiler.
    torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")(torch.ones(1, 2))
    for name in options.models or (SEEDED if is_gpu else PRETRAINED):
        print(f"\n{name}")
        torch.manual_seed(0)
        torch.compiler.reset()
        workload = (seeded if is_gpu else pretrained)(name, options.device)
        workload.model.to(options.device, torch.bfloat16 if is_gpu else torch.float32).eval()
        if options.modes:
            compare(workload, options)
        if name == options.lengths:
            torch.compiler.reset()
            vary_lengths(workload, 8 if is_gpu else 1, options.device)


if __name__ == "__main__":
    main()
