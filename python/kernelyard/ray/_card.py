"""Which card Ray has given to this process."""

import ctypes
import sys

from .._native import ConfigError


def reserved_card() -> str:
    """Its PCI address. Ray hides the other cards from CUDA, but from no API that we use."""
    address, device = ctypes.create_string_buffer(32), ctypes.c_int()
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        code = (
            cuda.cuInit(0)
            or cuda.cuDeviceGet(ctypes.byref(device), 0)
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
