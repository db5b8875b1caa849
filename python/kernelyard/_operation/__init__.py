"""`@operation`: Python functions as a reference and its candidates, on the caller's own arrays.

The runtime's selector makes every decision. This package describes a call to it as a problem of
`external` kernels, and makes the runs that it asks for. Each module imports only from those above.

| Module | Job |
|---|---|
| `device`, `cuda` | What is needed of an array library on one device, and NumPy's. |
| `torch_device`, `cupy_device` | The same for those. Each is imported at its first array. |
| `keys` | The key by which a call finds its problem. |
| `layout`, `form` | A call's tensors and other arguments, apart from its sizes. |
| `formula` | Turns `when` and `ranges` into a kernel file's expressions. |
| `kernel` | A function, its parameters and its variants. |
| `definition` | All that an operation's author has given. |
| `registration` | An operation as the runtime has it. `kernelyard.torch` has a kind of its own. |
| `signature` | Describes a form as an operation. |
| `distance` | Measures how far apart two outputs are, where they lie. |
| `timing` | Times jobs and trials, on the caller's thread. |
| `runner` | Runs variants on copies, and watches for cheating. |
| `trials` | Makes first runs, proofs and audits, in the background. |
| `problem` | Serves the calls that are timed, or that come with a trial. |
| `index` | Finds each call's problem. |
| `tuning` | Learns a call ahead of time. |
| `compiled` | Takes the place of a call inside `torch.compile`. |
| `decorator` | The public class, and the path of an ordinary call. |
"""

from .decorator import TunedFunction, operation

__all__ = ["TunedFunction", "operation"]
