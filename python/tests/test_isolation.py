import os
import select
from pathlib import Path

SAXPY = Path(__file__).parents[2] / "tests/saxpy"

START = f"""
    import contextlib
    import os
    import numpy as np
    import kernelyard as ky

    def start():
        rt = ky.Runtime(devices=["opencl0"], profile=None)
        assert rt.devices[0].kind == "software_gpu", "opencl0 must be PoCL"
        rt.register("{SAXPY}/kernels.toml")
        rt.register("{SAXPY}/crashes.toml")
        return rt

    def check(rt):
        x = np.arange(100, dtype=np.float32)
        assert (rt.call("saxpy", x=x, y=rt.tensor(x), a=2.0).numpy() == 3 * x).all()
"""


def test_a_variant_that_crashes_is_named_and_its_helper_dies_with_the_program(python):
    ran = python(
        START,
        """
        rt = start()
        print(rt.tune("saxpy", n=100).alternatives)
        check(rt)
        for process in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{process}/status") as status:
                if f"PPid:\\t{os.getpid()}\\n" in status.read():
                    print(process, flush=True)
        os._exit(0)
        """,
    )
    assert ran.returncode == 0, ran.stderr
    assert "it crashed a helper process" in ran.stdout
    _, helper = ran.stdout.splitlines()
    try:
        handle = os.pidfd_open(int(helper))
    except ProcessLookupError:
        return
    has_ended = select.select([handle], [], [], 60)[0]
    os.close(handle)
    assert has_ended


def test_with_no_helper_a_variant_is_not_tried_and_one_warning_says_so(python):
    ran = python(
        """
        import sys
        sys.executable = "/nowhere/python"
        """,
        START,
        """
        with start() as rt:
            for n in 100, 200:
                assert "rejected" not in repr(rt.tune("saxpy", n=n, seconds=20).alternatives)
            check(rt)
        """,
    )
    assert ran.returncode == 0, ran.stderr
    assert ran.stderr.count("no helper process starts") == 1, ran.stderr
