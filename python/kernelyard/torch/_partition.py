"""Decides which nodes stay in torch, and cuts the others into as few parts as that allows."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _native
from .._operation.device import Unsupported
from ._mappings import mapping_of
from ._part import Part, Target
from ._step import Step, call_of, is_update

_BEFORE_ANY_WEIGHT = "torch needs its result, and it depends on no input of floats"

# The most elements that are kept, of a tensor that torch would make alike at every call.
MAX_CONSTANT = 1 << 16

# A failed replay spoils all that it writes. On the CPU torch must be able to make that call again,
# to raise its own error. On a GPU that error would end the process.
IN_PLACE_DEVICES = {"cuda"}


class Partition:
    def __init__(self, graph: Graph, target: Target, weights: Mapping[Node, int]) -> None:
        self._nodes = list(graph.nodes)
        self.steps: dict[Node, Step] = {}
        self.left: dict[Node, str] = {}
        """Why each other node that torch runs stays there."""
        self.preliminary = _preliminary(self._nodes)
        self._find_steps(target)
        self.updates = {it for it in self._nodes if is_update(it) and self._may_take(it, target)}
        """The nodes that overwrite an input, and that the last part does."""
        self._leave_preliminaries()

        # torch has the even stages, and each odd one is a part.
        self._stages: dict[Node, int] = {}
        for node in self._nodes:
            step = self.steps.get(node)
            inputs = step.operands if step else node.all_input_nodes
            stage = max((self._stages[it] for it in inputs), default=0)
            if step is None or not step.is_view:
                stage += (stage + (step is not None)) % 2
            self._stages[node] = len(self._nodes) * 2 if is_update(node) else stage
        last = max((self._stages[n] for n, it in self.steps.items() if not it.is_view), default=0)
        self.updates = {
            it
            for it in self.updates
            if self._may_take(it, target) and self._stages[it.all_input_nodes[1]] == last
        }

        self._in_torch, members = self._assign()
        self.left = {node: why for node, why in self.left.items() if node in self._in_torch}
        self._parts: dict[int, Part] = {}
        hiding = _losing_nan(self._nodes)
        for stage, own in sorted(members.items()):
            outputs = [it for it in own if not it.is_view and it.node in self._in_torch]
            pairs = [it.all_input_nodes for it in self._nodes if it in self.updates]
            updates = {old: self.steps[new] for old, new in pairs if stage == last}
            hides = any(it.node in hiding and it.takes_indices for it in own)
            self._parts[stage] = Part(target, own, outputs, weights, updates, hides)
        self.parts = list(self._parts.values())
        self.steps = {step.node: step for own in members.values() for step in own}

    def module(self, root: GraphModule) -> Callable[..., Any]:
        """torch's share. Before the graph's own inputs it takes a function that runs a part."""
        graph = Graph()
        run_part, copies = graph.placeholder("run_part"), {}
        ordered = sorted(self._nodes[:-1], key=lambda it: self._stages[it] + self._stages[it] % 2)
        constants = _constants(self._nodes)
        numbers = {stage: number for number, stage in enumerate(self._parts)}
        for node in [it for it in self._nodes if it.op == "placeholder"]:
            copies[node] = graph.placeholder(node.name)
        for node in [*ordered, self._nodes[-1]]:
            stage = self._stages[node]
            for odd in [it for it in numbers if it <= stage or node.op == "output"]:
                part = self._parts[odd]
                arguments = run_part, numbers.pop(odd), *[copies[it] for it in part.inputs]
                results = graph.call_method("__call__", arguments)
                for index, step in enumerate(part.outputs):
                    copies[step.node] = graph.call_method("__getitem__", (results, index))
            if node in self._in_torch and node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if node in constants:
                    copies[node].target = _called_once(node.target)
        forward: Callable[..., Any] = GraphModule(root, graph).forward
        return forward

    def _find_steps(self, target: Target) -> None:
        refusals: dict[str, str | None] = {}
        for node in (it for it in self._nodes if it.op == "call_function"):
            try:
                step = Step(node, target.shapes, target.device)
            except Unsupported as why:
                self.left[node] = str(why)
                continue
            if step.kind not in refusals:
                refusals[step.kind] = _refusal(step, target)
            if refusal := refusals[step.kind]:
                self.left[node] = refusal
            else:
                self.steps[node] = step

    def _may_take(self, update: Node, target: Target) -> bool:
        """Whether a step makes the new value, and torch has no use for the input."""

        def is_ours(node: Node) -> bool:
            step = self.steps.get(node)
            return step is not None and (not step.is_view or all(map(is_ours, node.users)))

        old, new = update.all_input_nodes[0], update.all_input_nodes[-1]
        step = self.steps.get(new)
        if target.device.type not in IN_PLACE_DEVICES or not step or step.is_view or update.users:
            return False
        own = target.shapes.type_of(old.meta["val"])
        return (
            old.meta["val"].device == target.device
            and (own.dtype, own.shape) == (step.type.dtype, step.type.shape)
            and not own.varying_axes()
            and all(is_ours(it) for it in old.users if it is not update)
        )

    def _leave_preliminaries(self) -> None:
        """Masks and positions take a few small steps, which are not worth a part of their own."""
        needed: set[Node] = set()
        for node in (it for it in reversed(self._nodes) if it not in self.updates):
            step = self.steps.get(node)
            if step and node in needed and node in self.preliminary and not step.is_view:
                self.left[node], step = _BEFORE_ANY_WEIGHT, None
                del self.steps[node]
            # Such a call runs in torch only if one of its results is needed there.
            has_several = isinstance(node.meta.get("val"), tuple | list) and node.op != "output"
            if step.is_view and node in needed if step else node in needed or not has_several:
                needed.update(node.all_input_nodes)

    def _assign(self) -> tuple[set[Node], dict[int, list[Step]]]:
        """The nodes whose values torch has, and the steps of each part."""
        in_torch = {self._nodes[-1], *filter(_is_check, self._nodes)} - self.updates
        # The stages that use each step's result.
        users: dict[Node, set[int]] = {node: set() for node in self._nodes}
        for _, new in (it.all_input_nodes for it in self.updates):
            users[new].add(self._stages[new])
        members: dict[int, list[Step]] = {}
        for node in reversed(self._nodes):
            step, stages = self.steps.get(node), users[node]
            is_ours = step is not None and not step.is_view
            if step is None or not step.is_view:
                own = {self._stages[node]} if is_ours else set()
                if stages - own:
                    in_torch.add(node)
                stages = own if stages or node in in_torch else set()
            if node in in_torch and not is_ours:
                in_torch.update(node.all_input_nodes)
            for stage in stages if step else ():
                assert step is not None
                members.setdefault(stage, []).append(step)
                for operand in step.operands:
                    users[operand].add(stage)
        return in_torch, {stage: own[::-1] for stage, own in members.items()}


def _refusal(step: Step, target: Target) -> str | None:
    """The runtime knows best what its operations take, so the step is recorded once, alone."""
    try:
        Part(target, [step], [step], {}, {}).try_out()
    except (Unsupported, TypeError, RuntimeError, _native.CallError, _native.KernelError) as why:
        return str(why).partition("\n")[0]
    return None


def _preliminary(nodes: list[Node]) -> set[Node]:
    """Those that depend on no input of floats, and so on no weight."""
    found: set[Node] = set()
    for node in nodes:
        is_float_input = node.op == "placeholder" and _holds_floats(node.meta.get("val"))
        if not is_float_input and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def _constants(nodes: list[Node]) -> set[Node]:
    """The small tensors that depend on no input, and can share no memory with a result."""
    found: set[Node] = set()
    for node in nodes:
        value = node.meta.get("val")
        if mapping_of(node.target) and found.issuperset(node.all_input_nodes):
            count = value.numel() if isinstance(value, torch.Tensor) else None
            if type(count) is int and count <= MAX_CONSTANT:
                found.add(node)
    exposed = set(nodes[-1].all_input_nodes)
    views = [it for it in nodes if (mapping_of(it.target) or (None, True))[1]]
    for node in (it for it in reversed(views) if it in exposed):
        exposed.update(node.all_input_nodes)
    for node in (it for it in views if not exposed.isdisjoint(it.all_input_nodes)):
        exposed.add(node)
    return found - exposed


def _called_once(function: Any) -> Callable[..., Any]:
    results: list[Any] = []

    def constant(*args: Any, **kwargs: Any) -> Any:
        if not results:
            results.append(function(*args, **kwargs))
        return results[0]

    return constant


def _losing_nan(nodes: list[Node]) -> set[Node]:
    """Those in which a NaN may leave no trace: it may be compared, or meet an unknown operation."""
    found: set[Node] = set()
    for node in reversed(nodes):
        value = node.meta.get("val")
        is_known = mapping_of(call_of(node)[0].target) is not None or is_update(node)
        loses_nan = isinstance(value, torch.Tensor) and not (is_known and value.is_floating_point())
        if loses_nan or not found.isdisjoint(node.users):
            found.add(node)
    return found


def _holds_floats(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _is_check(node: Node) -> bool:
    """Whether it is there for what it does, as an assertion is. Dead nodes have been removed."""
    is_idle = node.target is torch.ops.aten._assert_tensor_metadata.default
    return node.op == "call_function" and not node.users and not is_idle
