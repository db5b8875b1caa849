"""`torch.compile(model, backend="kernelyard")`.

Each graph that torch hands over becomes an operation with two kernels. Its reference is that graph
as torch runs it. Its candidate runs parts of it as kernelyard's graphs, with torch between them.
`_operation` has the selector's side. Each module here imports only from those above it.

| Module | Job |
|---|---|
| `_shapes` | A graph's sizes, and the expressions of them that torch has traced. |
| `_lowering` | What a mapping makes its jobs with. |
| `_layouts`, `_layers` | The mappings that take more than a line. |
| `_mappings` | The table: a line for each of torch's operations. |
| `_idioms` | Runs of nodes that are one operation here. |
| `_step` | One node, with its mapping. |
| `_part` | Steps that are recorded and replayed as one. |
| `_partition` | Decides what stays in torch, and cuts the rest into parts. |
| `_program` | The candidate. |
| `_variation` | Other valid arguments, made from a call's. |
| `_inspection` | Compares each step with torch's, on the same operands. |
| `_turns` | Keeps calls and trials on the CPU out of each other's way. |
| `_practice` | Lets the candidate's kernels learn before it serves. |
| `_trials` | The operation as the runtime has it, and its trials' runs. |
| `_report` | What `explain` returns. |
| `_compiled` | Serves a graph's calls. |
| `_backend` | The options, and the graphs that only torch may run. |
"""

from ._backend import backend, explain
from ._compiled import tuning
from ._report import GraphReport, LeftInTorch, Report

__all__ = ["GraphReport", "LeftInTorch", "Report", "backend", "explain", "tuning"]
