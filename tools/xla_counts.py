"""What XLA makes of a function for an H100, without one. It needs JAX's CUDA plug-in.

Launches and bytes are read from the optimised program, along the path that clean data takes.
"""

import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_core: 233472
  shared_memory_per_block_optin: 232448 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
platform_name: "CUDA" dnn_version_info { major: 9 } device_description_str: "NVIDIA H100 80GB HBM3"
"""
# These touch no memory.
FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
FREE |= {"conditional", "fusion-start"}


class Operation(NamedTuple):
    kind: str
    size: int
    operands: list
    attributes: str


class Counts(NamedTuple):
    launches: int
    #: Bytes read and written, and bytes of temporaries, over those of the input.
    moved: float
    temporaries: float


def _size(types):
    shapes = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", n))) for bits, n in shapes
    )


def _computations(text):
    found = {}
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = found["entry" if head[1] else head[2]] = {}
        elif step := re.match(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", line):
            operands = re.findall(r"%([\w.-]+)", step[4]) or [step[4]]
            current[step[1]] = Operation(step[3], _size(step[2]), operands, step[5])
    return found


def _read_of(body, name, whole):
    """How much a fusion reads of a value: only the slices, if it takes nothing else."""
    total = 0
    for user, (kind, size, operands, _) in body.items():
        if name not in operands or (kind == "dynamic-update-slice" and name == operands[0]):
            continue
        if kind in ("bitcast", "transpose") and any(user in o.operands for o in body.values()):
            total += _read_of(body, user, whole)
        else:
            total += size if "slice" in kind.split("-")[-1:] or kind == "gather" else whole
    return min(total, whole)


def _moved(computations, scope, operation):
    sizes = [scope[name].size for name in operation.operands if name in scope]
    if operation.kind != "fusion":
        return operation.size + (operation.size if operation.kind == "fusion-done" else sum(sizes))
    body, total = _called(computations, operation, "calls"), operation.size
    reads = {}
    for name, (kind, size, operands, _) in body.items():
        if kind == "parameter":
            source = operation.operands[int(operands[0])]
            reads[source] = max(reads.get(source, 0), _read_of(body, name, size))
        elif kind == "dynamic-update-slice":
            # It writes in place.
            total -= size - body[operands[1]].size
    return total + sum(reads.values())


def _called(computations, operation, role):
    return computations[re.search(rf"{role}=%([\w.-]+)", operation.attributes)[1]]


def _launches(computations, scope):
    """The bytes of each. A loop of unknown length is the fallback's, and does not run."""
    for operation in scope.values():
        if operation.kind == "while":
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', operation.attributes)
            body = _called(computations, operation, "body" if trips else "condition")
            yield from list(_launches(computations, body)) * int(trips[1] if trips else 1)
        elif operation.kind == "call":
            yield from _launches(computations, _called(computations, operation, "to_apply"))
        elif operation.kind not in FREE:
            yield _moved(computations, scope, operation)


def count(function, *shapes):
    """For float32 arguments of those shapes."""
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    place = jax.sharding.SingleDeviceSharding(topology.devices[0])
    arguments = [jax.ShapeDtypeStruct(shape, "float32", sharding=place) for shape in shapes]
    compiled = jax.jit(function).lower(*arguments).compile()
    computations, memory = _computations(compiled.as_text()), compiled.memory_analysis()
    launches, size = (
        list(_launches(computations, computations["entry"])),
        memory.argument_size_in_bytes,
    )
    return Counts(len(launches), sum(launches) / size, memory.temp_size_in_bytes / size)
