"""What a device is, and what it can do."""

import json

from ._record import Record


class Limits(Record):
    """What a kernel may ask of a device."""

    __slots__ = ()

    max_threads: int
    """Threads in one workgroup. On the CPU, threads in its pool."""
    max_workgroup_bytes: int
    max_workgroups: int
    """Along one axis of a dispatch."""
    max_loop_iterations: int
    """In one thread."""
    max_tensor_bytes: int


class DeviceInfo(Record):
    """A device that a runtime uses."""

    __slots__ = ()

    name: str
    """`cpu`, or its API and a number: `cuda0`, `opencl0`, or `gpu0` for wgpu."""
    kind: str
    """`cpu`, `discrete_gpu`, `integrated_gpu` or `software_gpu`."""
    target: str
    """Which kernels it runs: those for `cpu`, or those for `gpu`."""
    backend: str
    """The API that drives it, such as `cuda` or `vulkan`."""
    features: list[str]
    """What it can do that others may not, such as `f16`."""
    model: str
    driver: str
    pci_address: str | None
    timestamps: bool
    """Whether kernels are timed by the device's own clock, and not the host's."""
    limits: Limits


def read_devices(text: str) -> list[DeviceInfo]:
    return [DeviceInfo(report, limits=Limits(report["limits"])) for report in json.loads(text)]
