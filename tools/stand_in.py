"""A stand-in H100 under the real CuPy, for counting. Import it before CuPy.

CuPy dispatches, allocates and compiles with NVRTC as it would for a device. Launches are only
recorded, so arrays hold zeros and prove no value. This replaces CuPy's private bindings to the
CUDA libraries, and therefore needs the version that the noxfile pins.
"""

import contextlib
import ctypes
import itertools
import math
import mmap
import re
from typing import NamedTuple

from cupy_backends.cuda.api import driver, runtime


class Launch(NamedTuple):
    name: str
    #: The size of all its array arguments, whether or not it touches every element.
    bytes: int
    stream: int = 0
    device: int = 0
    threads: int = 0


class Recording(NamedTuple):
    launches: list
    #: The sizes of copies to the host, each of which waits for the device.
    reads: list

    @property
    def bytes(self):
        return sum(launch.bytes for launch in self.launches)


#: The source of each module that was loaded.
sources = {}
_record, _device, _handles, _functions, _alive = Recording([], []), [0], itertools.count(1), {}, []


@contextlib.contextmanager
def recording():
    global _record
    _record = Recording([], [])
    yield _record
    _record = Recording([], [])


def _log(name, size, stream=0, threads=0):
    _record.launches.append(Launch(name, size, stream, _device[0], threads))


def _replace(module, **functions):
    """Cython modules call each other through function pointers, which they find in capsules."""
    api = ctypes.pythonapi
    api.PyCapsule_GetName.restype, api.PyCapsule_New.restype = ctypes.c_char_p, ctypes.py_object
    types = {"PyObject *": ctypes.py_object, "int": ctypes.c_int, "unsigned int": ctypes.c_uint}
    for name, function in functions.items():
        signature = api.PyCapsule_GetName(ctypes.py_object(module.__pyx_capi__[name]))
        declared = signature.decode().replace(" __pyx_skip_dispatch", "")
        words = re.split(r" ?\(|, ", declared[:-1])
        prototype = ctypes.PYFUNCTYPE(*(types.get(word, ctypes.c_ssize_t) for word in words))
        pointer = prototype(lambda *arguments, function=function: function(*arguments[:-1]))
        module.__pyx_capi__[name] = api.PyCapsule_New(pointer, signature, None)
        setattr(module, name, function)
        # CuPy still calls them while the interpreter shuts down.
        api.Py_IncRef(ctypes.py_object((pointer, signature)))


def _allocate(size, *_):
    """Pages that nothing touches take no memory."""
    no_reserve = 0x4000
    _alive.append(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve))
    return ctypes.addressof(ctypes.c_char.from_buffer(_alive[-1]))


def _copy(target, source, size, kind, stream=0):
    if kind == runtime.memcpyDeviceToHost:
        _record.reads.append(size)
        ctypes.memset(target, 0, size)
    else:
        _log("copy", 2 * size, stream)


def _function(module, name):
    found = re.search(rf"\b{name}\s*\((.*?)\)\s*{{", sources.get(module, ""), re.S)
    parameters = re.findall(r"(?:[^,<]|<[^>]*>)+", found[1]) if found else []
    _functions[handle := next(_handles)] = name, parameters
    return handle


def _launch(handle, blocks, _y, _z, threads, _ty, _tz, shared, stream, arguments, extra):
    (name, parameters), size = _functions[handle], 0
    for i, parameter in enumerate(parameters):
        if array := re.search(r"CArray<([\w ]+), (\d+)", parameter):
            # A pointer and a size, then the shape and the strides.
            ndim, address = int(array[2]), (ctypes.c_void_p * (i + 1)).from_address(arguments)[i]
            fields = (ctypes.c_ssize_t * (2 + 2 * ndim)).from_address(address)[2:]
            width = (
                1 if re.search("bool|char", array[1]) else 4 if array[1] in ("float", "int") else 8
            )
            size += width * math.prod(n for n, step in zip(fields, fields[ndim:]) if step)  # noqa: B905
    _log(name, size, stream, blocks * threads)


def _nothing(*_):
    return 0


# By their numbers in cudaDeviceAttr: threads and shared memory per block, processors, and the
# major compute capability.
_H100 = {1: 1024, 8: 49152, 16: 132, 75: 9}
_IDLE = (
    "free freeHost _ensure_context deviceSynchronize deviceCanAccessPeer pointerGetMemoryType "
    "streamSynchronize streamIsCapturing streamDestroy eventRecord eventQuery eventDestroy"
)
_replace(
    runtime,
    **dict.fromkeys(_IDLE.split(), _nothing),
    **dict.fromkeys(("malloc", "hostAlloc"), _allocate),
    **dict.fromkeys(("memcpy", "memcpyAsync"), _copy),
    **dict.fromkeys(("driverGetVersion", "runtimeGetVersion"), lambda: 13000),
    **dict.fromkeys(
        ("streamCreate", "streamCreateWithPriority", "eventCreateWithFlags"),
        lambda *_: next(_handles),
    ),
    memset=lambda pointer, value, size: _log("memset", size),
    memsetAsync=lambda pointer, value, size, stream: _log("memset", size, stream),
    getDevice=lambda: _device[0],
    setDevice=lambda number: _device.__setitem__(0, number),
    getDeviceCount=lambda: 2,
    getDeviceProperties=lambda number: {"warpSize": 32},
    deviceGetAttribute=lambda attribute, number: _H100.get(attribute, 0),
)
_replace(
    driver,
    launchKernel=_launch,
    moduleLoadData=lambda image: len(sources),
    moduleGetFunction=_function,
    moduleUnload=_nothing,
)

import cupy  # noqa: E402
from cupy.cuda import compiler, cub, thrust  # noqa: E402
from cupy_backends.cuda.libs import cublas  # noqa: E402


def _compile(source, *arguments, real=compiler._compile_module_with_cache, **options):
    sources[len(sources) + 1] = source
    return real(source, *arguments, **options)


def _gemm(handle, transpose_a, transpose_b, m, n, k, alpha, a, kind, *rest):
    stack = rest[-3] if len(rest) > 11 else 1
    _log("gemm", stack * (m * k + n * k + m * n) * (4 if kind == runtime.CUDA_R_32F else 8))


def _reduce(array, operation, axes, kept, out=None, keepdims=False, *_):
    _log("reduce", array.nbytes, cupy.cuda.get_current_stream().ptr)
    shape = [n if i in kept else 1 for i, n in enumerate(array.shape) if keepdims or i in kept]
    places = operation in (cub.CUPY_CUB_ARGMIN, cub.CUPY_CUB_ARGMAX)
    return cupy.empty(shape, int if places else array.dtype) if out is None else out


def _in_place(name):
    return lambda array, *_: _log(name, 2 * getattr(array, "nbytes", 0)) or array


compiler._compile_module_with_cache = _compile
cublas.create, cublas.destroy, cublas.setStream = lambda: 1, _nothing, _nothing
cublas.gemmEx = cublas.gemmStridedBatchedEx = _gemm
cub.device_reduce = cub.device_segmented_reduce = _reduce
cub.device_scan, thrust.sort, thrust.argsort = _in_place("scan"), *[_in_place("sort")] * 2
