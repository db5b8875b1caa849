"""Says how to start the helper process, in which .cu and .cl variants are tried."""

import sys
from pathlib import Path

from . import _native

# It loads only the extension, so it starts quickly and runs none of the program's own code.
_PROGRAM = """
import sys
from importlib.util import module_from_spec, spec_from_file_location

spec = spec_from_file_location("_native", sys.argv[1])
module = module_from_spec(spec)
spec.loader.exec_module(module)
module.serve_as_helper()
"""


def set_command() -> None:
    # In a frozen or an embedding program, `sys.executable` may be that program itself.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    if is_python and not getattr(sys, "frozen", False):
        _native.set_helper_command([sys.executable, "-S", "-P", "-c", _PROGRAM, _native.__file__])
