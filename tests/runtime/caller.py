"""Runs in a process whose libcuda.so.1 is the fake driver."""

import ctypes

import numpy as np

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    """A NumPy view that claims, through DLPack, to lie at `address` on a GPU."""

    def __init__(self, address, rows, columns, dtype="float16", view=lambda array: array):
        self.address, self.array = address, view(np.zeros((rows, columns), dtype))

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        tensor = _capsule_pointer(capsule, b"dltensor")
        ctypes.c_int64.from_address(tensor).value = self.address
        ctypes.c_int32.from_address(tensor + 8).value = 2
        return capsule
