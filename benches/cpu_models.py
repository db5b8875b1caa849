"""MiniLM and ResNet-18 in f32 on the CPU, beside ONNX Runtime on the same cores.

pip install ./python onnx onnxruntime huggingface_hub safetensors
python3 benches/cpu_models.py

Both engines have their default settings, and take and return NumPy arrays. kernelyard starts from
an empty profile, and runs each model both job by job and as a graph. The three take turns, and each
figure is the median of its rounds. With --tune, ResNet's convolutions are tuned before it is timed.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

import kernelyard as ky

Array = NDArray[Any]
Run = Callable[[], Array]

TOKENS = 128
# ONNX Runtime's threads spin for a while after its last run, and would slow the next round.
WARM_UP_SECONDS = 0.1


class MiniLM:
    """BERT with six layers. It returns each token's last state."""

    LAYERS, HEADS, EPS = 6, 12, 1e-12

    def __init__(self, rt: ky.Runtime) -> None:
        path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
        self.rt = rt
        self.weights = {name: rt.tensor(array) for name, array in load_file(path).items()}

    def forward(self, ids: ky.Tensor, is_seen: ky.Tensor, types: ky.Tensor) -> ky.Tensor:
        call, (batch, tokens) = self.rt.call, ids.shape

        def table(name: str) -> ky.Tensor:
            return self.weights[f"embeddings.{name}_embeddings.weight"]

        def heads(x: ky.Tensor) -> ky.Tensor:
            return x.reshape((batch, tokens, self.HEADS, -1)).permute(0, 2, 1, 3)

        words = call("gather", table=table("word"), indices=ids)
        x = call("add", a=words, b=call("gather", table=table("token_type"), indices=types))
        x = call("add", a=x, b=table("position")[:tokens])
        x = self.norm("embeddings", x.reshape((batch * tokens, -1)))
        for index in range(self.LAYERS):
            layer = f"encoder.layer.{index}"
            names = (f"{layer}.attention.self.{name}" for name in ("query", "key", "value"))
            q, k, v = (heads(self.linear(name, x)) for name in names)
            mixed = call("attention", q=q, k=k, v=v, mask=is_seen)
            mixed = mixed.permute(0, 2, 1, 3).contiguous().reshape(x.shape)
            x = self.linear(f"{layer}.attention.output.dense", mixed, residual=x)
            x = self.norm(f"{layer}.attention.output", x)
            wide = call("gelu_erf", x=self.linear(f"{layer}.intermediate.dense", x))
            x = self.norm(f"{layer}.output", self.linear(f"{layer}.output.dense", wide, residual=x))
        states: ky.Tensor = x.reshape((batch, tokens, -1))
        return states

    def linear(self, name: str, x: ky.Tensor, residual: ky.Tensor | None = None) -> ky.Tensor:
        weight, bias = (self.weights[f"{name}.{part}"] for part in ("weight", "bias"))
        c: ky.Tensor = self.rt.call("matmul", a=x, b=weight, b_t=True, bias=bias, residual=residual)
        return c

    def norm(self, name: str, x: ky.Tensor) -> ky.Tensor:
        weight, bias = (self.weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        out: ky.Tensor = self.rt.call("layer_norm", x=x, weight=weight, bias=bias, eps=self.EPS)
        return out


def resnet_weights() -> dict[str, Array]:
    """With each batch norm folded into the convolution before it."""
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {name: stored[name] for name in ("fc.weight", "fc.bias")}
    for conv in (name.removesuffix(".weight") for name, it in stored.items() if it.ndim == 4):
        norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
        scale = stored[f"{norm}.weight"] / np.sqrt(stored[f"{norm}.running_var"] + 1e-5)
        weights[f"{conv}.weight"] = stored[f"{conv}.weight"] * scale[:, None, None, None]
        weights[f"{conv}.bias"] = stored[f"{norm}.bias"] - stored[f"{norm}.running_mean"] * scale
    return weights


def resnet_blocks() -> Iterator[tuple[str, int]]:
    """Each block's name and stride."""
    for stage in range(1, 5):
        yield f"layer{stage}.0", 1 if stage == 1 else 2
        yield f"layer{stage}.1", 1


class ResNet:
    """ResNet-18. It returns each image's logits."""

    def __init__(self, rt: ky.Runtime, weights: dict[str, Array]) -> None:
        self.rt = rt
        self.weights = {name: rt.tensor(array) for name, array in weights.items()}
        self.problems: dict[str, dict[str, int]] = {}

    def tune(self, images: Array, seconds: float) -> None:
        """Tunes each different convolution for at most so long."""
        self.forward(self.rt.tensor(images)).numpy()
        for problem in dict.fromkeys(tuple(it.items()) for it in self.problems.values()):
            self.rt.tune("conv2d", seconds, has_bias=True, **dict(problem))

    def forward(self, images: ky.Tensor) -> ky.Tensor:
        call = self.rt.call
        x = call("relu", x=self.conv("conv1", images, 2))
        x = call(
            "max_pool2d", x=x, kernel_h=3, kernel_w=3, stride_h=2, stride_w=2, pad_h=1, pad_w=1
        )
        for block, stride in resnet_blocks():
            y = call("relu", x=self.conv(f"{block}.conv1", x, stride))
            y = self.conv(f"{block}.conv2", y, 1)
            if stride > 1:
                x = self.conv(f"{block}.downsample.0", x, stride)
            x = call("relu", x=call("add", a=x, b=y))
        x = call("mean_rows", x=x.reshape((*x.shape[:2], -1)))
        weight, bias = self.weights["fc.weight"], self.weights["fc.bias"]
        logits: ky.Tensor = call("matmul", a=x, b=weight, b_t=True, bias=bias)
        return logits

    def conv(self, name: str, x: ky.Tensor, stride: int) -> ky.Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        pad = weight.shape[-1] // 2
        window = {"stride_h": stride, "stride_w": stride, "pad_h": pad, "pad_w": pad}
        self.problems[name] = dict(zip("nchwkcrs", x.shape + weight.shape, strict=True)) | window
        out: ky.Tensor = self.rt.call("conv2d", x=x, weight=weight, bias=bias, **window)
        return out


def resnet_graph(weights: dict[str, Array]) -> bytes:
    """The same network as an ONNX model, with the nodes that torch's exporter gives it."""
    nodes: list[Any] = []

    def node(kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"value{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def conv(name: str, x: str, stride: int) -> str:
        size = weights[f"{name}.weight"].shape[-1]
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return node("Conv", x, f"{name}.weight", f"{name}.bias", **window)

    x = node("Relu", conv("conv1", "images", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block, stride in resnet_blocks():
        y = conv(f"{block}.conv2", node("Relu", conv(f"{block}.conv1", x, stride)), 1)
        if stride > 1:
            x = conv(f"{block}.downsample.0", x, stride)
        x = node("Relu", node("Add", y, x))
    x = node(
        "Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1
    )
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())


def session(model: str | bytes, threads: int) -> Callable[..., Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    loaded = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda **inputs: np.asarray(loaded.run(None, inputs)[0])


def milliseconds(run: Run, seconds: float) -> float:
    """The mean time of as many runs as start within `seconds`."""
    started, runs = time.perf_counter(), 0
    while runs == 0 or time.perf_counter() - started < seconds:
        run()
        runs += 1
    return 1e3 * (time.perf_counter() - started) / runs


def ways(rt: ky.Runtime, forward: Callable[..., ky.Tensor], *inputs: Array) -> dict[str, Run]:
    def run(model: Callable[..., ky.Tensor]) -> Array:
        return model(*(rt.tensor(array) for array in inputs)).numpy()

    return {"job by job": partial(run, forward), "as a graph": partial(run, rt.graph(forward))}


def compare(name: str, ours: dict[str, Run], theirs: Run, args: argparse.Namespace) -> None:
    def timed(run: Run) -> float:
        milliseconds(run, WARM_UP_SECONDS)
        return milliseconds(run, args.seconds)

    rounds = [[timed(run) for run in (theirs, *ours.values())] for _ in range(args.rounds)]
    their_times, *our_times = zip(*rounds, strict=True)
    print(f"{name}: ONNX Runtime {median(their_times):.1f} ms")
    wanted = theirs()
    for (way, run), times in zip(ours.items(), our_times, strict=True):
        error = np.abs(run() - wanted).max() / np.abs(wanted).max()
        if not error < 1e-4:
            raise SystemExit(f"{name}, {way}: the outputs differ by {error:.1e} of the largest")
        ratios = [peer / own for own, peer in zip(times, their_times, strict=True)]
        print(
            f"  {way}: {median(times):.1f} ms, ratio {median(their_times) / median(times):.2f}"
            f" ({min(ratios):.2f} to {max(ratios):.2f} by round), outputs within {error:.0e}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each engine in a round")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="for each convolution")
    args = parser.parse_args()

    print(f"ONNX Runtime {onnxruntime.__version__}, {args.threads} threads")
    random = np.random.default_rng(0)
    with ky.Runtime(devices=["cpu"], threads=args.threads, profile=None) as rt:
        minilm = MiniLM(rt)
        peer = session(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), args.threads)
        for batch in args.batches:
            ids = random.integers(1000, 30_000, (batch, TOKENS))
            # Each sentence after the first is shorter, and so has padding.
            lengths = TOKENS - np.arange(batch) * TOKENS // (2 * batch)
            mask, types = (np.arange(TOKENS) < lengths[:, None]).astype(np.int64), 0 * ids
            theirs = partial(peer, input_ids=ids, attention_mask=mask, token_type_ids=types)
            ours = ways(rt, minilm.forward, ids, mask[:, None, None, :] == 1, types)
            compare(f"MiniLM, {batch} x {TOKENS}", ours, theirs, args)

        weights = resnet_weights()
        resnet, peer = ResNet(rt, weights), session(resnet_graph(weights), args.threads)
        for batch in args.batches:
            images = random.standard_normal((batch, 3, 224, 224), np.float32)
            if args.tune:
                resnet.tune(images, args.tune)
            theirs = partial(peer, images=images)
            compare(f"ResNet-18, {batch}", ways(rt, resnet.forward, images), theirs, args)


if __name__ == "__main__":
    main()
