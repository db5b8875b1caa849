"""Finding the GPU that Ray has reserved for this process."""

import ctypes
import os
import sys

from .._native import ConfigError


def pci_address(gpu_id: str) -> str:
    """The PCI address of the GPU with this Ray id.

    Ray hides the other GPUs only from CUDA. Vulkan sees them all, and may order them differently.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    ordinal = visible.index(gpu_id) if gpu_id in visible else int(gpu_id)
    address, device = ctypes.create_string_buffer(32), ctypes.c_int()
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        code = (
            cuda.cuInit(0)
            or cuda.cuDeviceGet(ctypes.byref(device), ordinal)
            or cuda.cuDeviceGetPCIBusId(address, len(address), device)
        )
        if code:
            raise OSError(f"CUDA gives the error {code}")
    except OSError as error:
        raise ConfigError(
            f"cannot tell which card Ray has reserved, since that takes NVIDIA's driver: {error}; "
            'name the devices instead of "gpu", as in devices=["cpu", "gpu0"]'
        ) from None
    return address.value.decode()
