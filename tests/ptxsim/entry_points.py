"""The stand-in's functions as C functions, which is how `cuGetProcAddress` gives them out."""

import ctypes
import threading
from ctypes import c_size_t, c_ubyte, c_uint, c_uint64

from cuda.bindings import driver as cu

PARAMETERS = {
    "cuCtxPushCurrent": [c_size_t],
    "cuCtxPopCurrent": [ctypes.POINTER(c_size_t)],
    "cuLaunchKernel": [c_size_t, *[c_uint] * 7, c_size_t, c_size_t, c_size_t],
    "cuMemsetD8Async": [c_uint64, c_ubyte, c_size_t, c_size_t],
    "cuMemcpyDtoHAsync": [c_size_t, c_uint64, c_size_t, c_size_t],
    "cuStreamSynchronize": [c_size_t],
    "cuEventRecord": [c_size_t, c_size_t],
    "cuStreamWaitEvent": [c_size_t, c_size_t, c_uint],
}


class EntryPoints:
    """An exception cannot pass through C. The call fails instead, and asking for the error's text raises it."""

    def __init__(self, driver):
        self._driver, self._functions, self._thread = driver, {}, threading.local()

    def address(self, name):
        if name not in self._functions:
            prototype = ctypes.CFUNCTYPE(ctypes.c_int, *PARAMETERS[name])
            self._functions[name] = prototype(lambda *arguments: self._call(name, arguments))
        return ctypes.cast(self._functions[name], ctypes.c_void_p).value

    def raise_pending(self):
        if error := vars(self._thread).pop("error", None):
            raise error

    def _call(self, name, arguments):
        try:
            self._driver.counters["native calls"] += 1
            if name != "cuCtxPopCurrent":
                return int(getattr(self._driver, name)(*arguments)[0])
            status, context = self._driver.cuCtxPopCurrent()
            arguments[0][0] = int(context or 0)
            return int(status)
        except BaseException as error:
            self._thread.error = error
            return int(cu.CUresult.CUDA_ERROR_UNKNOWN)
