"""Reading a dense batch a tile at a time: a few rows of as many fits as there are lanes.

One small kernel for each stored type copies values into lanes, whatever their strides. So the
kernels that do arithmetic are compiled only once for each precision.
"""

from typing import Any

import numpy as np
from numba import from_dtype, types

from manyfit._data import Data, Index, Model
from manyfit._kernels.on_numba import memory
from manyfit._kernels.on_numba.compiling import kernel
from manyfit._kernels.on_numba.lanes import Lanes, where
from manyfit._kernels.on_numba.memory import (
    at_address,
    gather,
    load,
    prefetch,
    run,
    transpose,
    zero,
)
from manyfit._kernels.on_numba.sources import addresses, stored_type
from manyfit._tree import Array, DType, Shape

# A tile should fit the fastest cache, and its sums are added term by term.
TILE_ROWS = 32
# The next fits are fetched while these are summed, if they take no more than this.
CACHE_BYTES = 2**18

# A plan is an array of integers. It begins with these, of which `RAW` is where a tile's values go
# and `WEIGHTS` where its weights do, with 0 on removed rows.
STAGE, N, ROWS, FITS, VALUES, MASKS, WEIGHTED, OMIT, RAW, WEIGHTS, SOURCES, COLUMNS = range(12)
# Then come `SOURCES` records of these. The columns of a source's array make one or more runs.
LOADER, ADDRESSES, RUNS, RUN_STRIDE, PER_ROW, ROW_STRIDE, STEP, TARGET, AHEAD, RECORD = range(10)
# From `COLUMNS` on, each column has its start and step in `RAW`: values, masks and then weights.
FIRST_SOURCE = COLUMNS + 1


@kernel
def _loader(kind: Lanes, dtype: DType) -> Any:
    stored, width, size = from_dtype(dtype), kind.width, dtype.itemsize

    def copy(lanes: int, offset: int, count: int, step: int, ahead: int, address: int) -> None:
        starts, target = at_address(types.int64, lanes), at_address(kind, address)
        if step == size and count >= width:
            for i in range(0, count, width):
                place = min(i, count - width)
                transpose(stored, starts, offset + place * size, ahead, target, place)
            return
        apart = False
        for lane in range(width):
            apart |= starts[lane] != starts[0] + lane * size
        for i in range(count):
            # The next fits may begin in the same cache line as these end.
            prefetch(starts[0] + offset + i * step + 3 * ahead)
            if apart:
                target[i] = gather(kind, stored, starts, offset + i * step)
            else:
                target[i] = load(kind, stored, starts[0] + offset + i * step)

    return copy, (types.int64,) * 6


@kernel
def _stage(kind: Lanes) -> Any:
    width, size = kind.width, memory.VECTOR_BYTES

    def stage(address: int, first: int, start: int, count: int) -> None:
        plan = at_address(types.int64, address)
        for number in range(plan[SOURCES]):
            source = at_address(types.int64, address + 8 * (FIRST_SOURCE + number * RECORD))
            starts, last = at_address(types.int64, source[ADDRESSES]), plan[FITS] - 1
            ahead = source[AHEAD] or starts[min(first + width, last)] - starts[first]
            lanes = source[ADDRESSES] + 8 * first
            if first + width > plan[FITS]:
                # Lanes past the last fit read it again.
                lanes = plan[WEIGHTS] - 2 * size
                for lane in range(width):
                    at_address(types.int64, lanes)[lane] = starts[min(first + lane, last)]
            for i in range(source[RUNS]):
                offset = start * source[ROW_STRIDE] + i * source[RUN_STRIDE]
                target = source[TARGET] + i * plan[ROWS] * size
                run(
                    source[LOADER],
                    (lanes, offset, count * source[PER_ROW], source[STEP], ahead, target),
                )

        raw, weights = at_address(kind, plan[RAW]), at_address(kind, plan[WEIGHTS])
        columns = at_address(types.int64, address + 8 * plan[COLUMNS])
        values, masks = plan[VALUES], plan[MASKS]
        for row in range(count if plan[WEIGHTED] + plan[OMIT] + masks else 0):
            weight = raw[columns[2 * (values + masks)] + row] if plan[WEIGHTED] else zero(kind) + 1
            for j in range(values, values + masks):
                weight = where(raw[columns[2 * j] + row * columns[2 * j + 1]] != 0, 0, weight)
            for j in range(values * plan[OMIT]):
                value = raw[columns[2 * j] + row * columns[2 * j + 1]]
                weight = where((value != value) | (weight != weight), 0, weight)
            weights[row] = weight

    return stage, (types.int64,) * 4


class Tiles:
    """The plan for reading `n` rows of each fit, from each of the rows at `starts`."""

    def __init__(
        self, model: Model, data: Data, batch: Shape, index: Index, starts: Array, n: int
    ) -> None:
        kind, values = memory.lanes_of(model.dtype), [op.values for op in (*data.x, data.y) if op]
        masks = [op.missing for op in data.operands if op.missing is not None]
        arrays = values + masks + ([data.weights.values] if data.weights else [])
        width = sum(array.shape[-1] for array in arrays)
        self.rows = rows = min(n, TILE_ROWS)
        # Two vectors for the addresses of the last lanes, then the weights, then the values.
        self._raw = memory.workspace((width + 1) * rows + 2)[2 * memory.VECTOR_BYTES :]
        self._raw[: rows * memory.VECTOR_BYTES].view(model.dtype)[:] = 1
        weights_at = self._raw.ctypes.data
        raw_at = weights_at + rows * memory.VECTOR_BYTES

        sources: list[int] = []
        columns: list[int] = []
        self._addresses = []
        for array in (array for array in arrays if array.shape[-1]):
            count, (row_stride, stride) = array.shape[-1], array.strides[-2:]
            found = addresses(array, batch, index)
            if len(starts) > 1 or starts[0]:
                found = (found[:, None] + starts * row_stride).ravel()
            self.fits = len(found)
            self._addresses.append(found)
            start, near = len(columns) // 2 * rows, abs(row_stride) < memory.VECTOR_BYTES * count
            ahead = (
                rows * row_stride if near and n * abs(row_stride) * kind.width > CACHE_BYTES else 0
            )
            if count > 1 and row_stride == count * stride:
                layout = [1, 0, count, row_stride, stride]
                columns += [entry for j in range(count) for entry in (start + j, count)]
            else:
                layout = [count, stride, 1, row_stride, row_stride]
                columns += [entry for j in range(count) for entry in (start + j * rows, 1)]
            loader, lanes = (
                _loader(kind, stored_type(array)).address,
                self._addresses[-1].ctypes.data,
            )
            sources += [loader, lanes, *layout, raw_at + start * memory.VECTOR_BYTES, ahead]

        widths = [sum(array.shape[-1] for array in group) for group in (values, masks)]
        header = [_stage(kind).address, n, rows, self.fits, *widths, data.weights is not None]
        header += [
            model.omit,
            raw_at,
            weights_at,
            len(sources) // RECORD,
            FIRST_SOURCE + len(sources),
        ]
        self._plan = np.array(header + sources + columns, np.int64)
        self.address = self._plan.ctypes.data
