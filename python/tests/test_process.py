"""Ctrl-C, forks and exits, each in an interpreter of its own."""

import signal

import pytest

START = """
    import fcntl, gc, os, signal, sys, threading
    import numpy as np
    import kernelyard as ky
    signal.signal(signal.SIGINT, signal.default_int_handler)
"""

# One job of many seconds, which leaves one place under the admission limit.
BUSY = """
    rt = ky.Runtime(devices=["cpu"], threads=1, profile=None, admission_limit=2)
    ones = np.ones(3, "f4")
    x, small = rt.tensor(np.zeros((8192, 8192), "f4")), rt.tensor(ones)
    def submit():
        return rt.submit("matmul", a=x, b=x, c=x)
    job = submit()
    def report():
        try:
            job.wait(0)
        except TimeoutError:
            print("still running", flush=True)
"""

# Threads no longer take turns, so the signal is sent only once a wait has let go of the GIL.
CTRL_C = """
    def press_ctrl_c_in_the_next_wait():
        sys.setswitchinterval(1000)
        go = threading.Event()
        threading.Thread(target=lambda: go.wait() and os.kill(os.getpid(), signal.SIGINT)).start()
        go.set()
"""


@pytest.mark.parametrize(
    "wait",
    [
        "job.wait()",
        "job.wait(1e30)",
        "job.selection()",
        "x.numpy()",
        "submit(), submit()",
        "submit(), rt.call('relu', x=x)",
        "submit(), rt.prepare('relu', x=x, out=x).submit()",
        "submit(), ky.submit_all([rt.prepare('relu', x=x, out=x)])",
        "submit(), small.write(ones)",
        "rt.tune('matmul', m=2048, n=2048, k=2048)",
        "rt.close()",
        "ky.Profile().save('held.json')",
    ],
)
def test_a_wait_releases_the_gil_and_ctrl_c_ends_it(python, wait):
    interrupt = f"""
        fcntl.flock(held := open("held.json.lock", "w"), fcntl.LOCK_EX)
        press_ctrl_c_in_the_next_wait()
        try:
            {wait}
        except KeyboardInterrupt:
            report()
        os._exit(0)
    """
    ended = python(START, BUSY, CTRL_C, interrupt)
    assert ended.stdout == "still running\n", ended.stderr


def test_a_runtime_serves_on_after_ctrl_c(python):
    interrupt = """
        rt = ky.Runtime(profile=None)
        press_ctrl_c_in_the_next_wait()
        try:
            rt.tune("matmul", m=300, n=300, k=300)
        except KeyboardInterrupt:
            print(rt.call("sum", x=np.arange(5, dtype="f4")).numpy())
    """
    ended = python(START, CTRL_C, interrupt)
    assert (ended.stdout, ended.returncode) == ("10.0\n", 0), ended.stderr


def test_dropping_does_not_wait_and_ctrl_c_ends_the_wait_at_exit(python):
    leave = """
        del rt, x, small
        report()
        import atexit
        atexit.register(press_ctrl_c_in_the_next_wait)
    """
    ended = python(START, BUSY, CTRL_C, leave)
    assert (ended.stdout, ended.returncode) == ("still running\n", -signal.SIGINT)


def test_after_a_fork_every_use_raises_and_the_parent_goes_on(python):
    fork = """
        rt, ones = ky.Runtime(profile=None), np.ones(3, "f4")
        x, kept = rt.tensor(ones), rt.tensor(ones)
        job = rt.submit("add", a=x, b=x, out=x)
        prepared = rt.prepare("add", a=x, b=x, out=x)
        if (child := os.fork()) == 0:
            for use in [
                x.numpy, job.wait, job.selection, job.cancel, rt.close, rt.statistics, ky.Runtime,
                lambda: x.write(ones), lambda: x[:1], lambda: rt.tensor(ones), lambda: rt.devices,
                lambda: rt.call("relu", x=x), lambda: rt.submit("relu", x=x, out=x),
                lambda: rt.tune("relu", n=3), lambda: rt.explain("relu", n=3),
                prepared.submit, prepared.set, lambda: ky.submit_all([prepared]),
                lambda: rt.register(text=""), lambda: ky.Profile().save("profile.json"),
            ]:
                try:
                    sys.exit(f"{use} gave {use()}")
                except ky.Error as error:
                    assert "after a fork" in str(error), error
            del use, x, job, prepared, rt
            gc.collect()
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), x.numpy())
    """
    ended = python(START, fork)
    assert (ended.stdout, ended.returncode) == ("7 [2. 2. 2.]\n", 0), ended.stderr


def test_a_fork_before_any_runtime_is_free_to_start_one(python):
    fork = """
        if os.fork() == 0:
            print(ky.Runtime(profile=None).call("sum", x=np.ones(3, "f4")).numpy())
        else:
            os.wait()
    """
    assert python(START, fork).stdout == "3.0\n"


def test_exit_with_live_tensors_jobs_and_threads_is_clean_and_saves(python):
    leave = """
        rt = ky.Runtime(devices=["gpu"], profile="profile.json")
        x = rt.tensor(np.ones((99, 99), "f4"))
        cycle = [x, rt.call("softmax", x=x).numpy()]
        cycle.append(cycle)
        def serve():
            while True:
                try:
                    rt.call("relu", x=x).numpy()
                except ky.ShutDownError:
                    pass
        threading.Thread(target=serve, daemon=True).start()
        jobs = [rt.submit("matmul", a=x, b=x, c=x) for _ in range(50)]
    """
    ended = python(START, leave)
    assert ended.returncode == 0 and "panic" not in ended.stderr, ended.stderr
    read = "print(sorted({row['operation'] for row in ky.Profile('profile.json').samples()}))"
    assert "matmul" in python(START, read).stdout


def test_a_tensor_keeps_its_runtime_running(python):
    orphan = """
        x = ky.Runtime(profile=None).call("relu", x=np.array([-1, 2], "f4"))[1:]
        gc.collect()
        ky.Runtime(profile=None).close()
        print(x.numpy())
    """
    assert python(START, orphan).stdout == "[2.]\n"
