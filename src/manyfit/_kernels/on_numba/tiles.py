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
    SIZE,
    at_address,
    gather,
    load,
    prefetch,
    run,
    transpose,
    zero,
)
from manyfit._kernels.on_numba.sources import addresses, arrays_of, stored_type
from manyfit._tree import Array, DType

# A tile should fit the fastest cache, and its sums are added term by term.
ROWS = 32
# The next fits are fetched while these are summed, if they take no more than this.
CACHE_BYTES = 2**18

# A plan is an array of integers that begins with these. `run(plan[READ], (plan's address, first
# fit, first row))` fills `TILE`, in which column j begins at j * ROWS. The first column has the
# weights, with 0 on removed rows. Then come the columns of `arrays_of`.
READ, TILE, N, FITS, VALUES, WEIGHTED, MASKS, OMIT, SOURCES, HEADER = range(10)
# A record of these follows for each array. Its values on some rows make one or more evenly spaced
# runs, and `PLACES` says where in the tile each value goes.
COPY, ADDRESSES, PLACES, RUNS, RUN_STRIDE, PER_ROW, ROW_STRIDE, STEP, AHEAD, RECORD = range(10)


@kernel
def _copy(kind: Lanes, dtype: DType) -> Any:
    stored, width, size = from_dtype(dtype), kind.width, dtype.itemsize

    def copy(
        lanes: int, offset: int, count: int, step: int, ahead: int, tile: int, to: int
    ) -> None:
        starts, values = at_address(types.int64, lanes), at_address(kind, tile)
        if step == size and count >= width:
            for i in range(0, count, width):
                at = min(i, count - width)
                transpose(stored, starts, offset + at * size, ahead, values, to + 8 * at)
            return
        apart, places = False, at_address(types.int64, to)
        for lane in range(width):
            apart |= starts[lane] != starts[0] + lane * size
        for i in range(count):
            # The next fits may begin in the same cache line as these end.
            prefetch(starts[0] + offset + i * step + 3 * ahead)
            if apart:
                values[places[i]] = gather(kind, stored, starts, offset + i * step)
            else:
                values[places[i]] = load(kind, stored, starts[0] + offset + i * step)

    return copy, (types.int64,) * 7


@kernel
def _read(kind: Lanes) -> Any:
    width = kind.width

    def read(address: int, first: int, start: int) -> None:
        plan = at_address(types.int64, address)
        rows, last, tile = min(ROWS, plan[N] - start), plan[FITS] - 1, at_address(kind, plan[TILE])
        for number in range(plan[SOURCES]):
            source = at_address(types.int64, address + 8 * (HEADER + number * RECORD))
            starts = at_address(types.int64, source[ADDRESSES])
            lanes = source[ADDRESSES] + 8 * first
            ahead = source[AHEAD] or starts[min(first + width, last)] - starts[first]
            if first + width > plan[FITS]:
                # Lanes past the last fit read it again. There is room for them before the tile.
                lanes = plan[TILE] - 2 * SIZE
                for lane in range(width):
                    at_address(types.int64, lanes)[lane] = starts[min(first + lane, last)]
            for i in range(source[RUNS]):
                offset = start * source[ROW_STRIDE] + i * source[RUN_STRIDE]
                count, to = rows * source[PER_ROW], source[PLACES] + 8 * i * ROWS
                run(source[COPY], (lanes, offset, count, source[STEP], ahead, plan[TILE], to))

        weights = 1 + plan[VALUES]
        masks = weights + plan[WEIGHTED]
        for row in range(rows if plan[WEIGHTED] + plan[MASKS] + plan[OMIT] else 0):
            weight = tile[weights * ROWS + row] if plan[WEIGHTED] else zero(kind) + 1
            for j in range(masks, masks + plan[MASKS]):
                weight = where(tile[j * ROWS + row] != 0, 0, weight)
            for j in range(1, masks * plan[OMIT]):
                weight = where(tile[j * ROWS + row] != tile[j * ROWS + row], 0, weight)
            tile[row] = weight

    return read, (types.int64,) * 3


class Tiles:
    """The plan for reading `n` rows of each fit at `index`, from each of the rows at `starts`."""

    def __init__(self, model: Model, data: Data, index: Index, starts: Array, n: int) -> None:
        kind, arrays, batch = memory.lanes_of(model.dtype), arrays_of(data), data.batch
        width = 1 + sum(a.shape[-1] for a in arrays)
        values = sum(op.values.shape[-1] for op in (*data.x, data.y) if op)
        tile = memory.workspace(2 + width * ROWS)[2 * SIZE :]
        tile[: ROWS * SIZE].view(model.dtype)[:] = 1
        # The plan holds only addresses, so this keeps their arrays alive.
        self._arrays, records, column = [tile], [], 1
        for array in (array for array in arrays if array.shape[-1]):
            count, (row_stride, stride) = array.shape[-1], array.strides[-2:]
            fits = addresses(array, batch, index)
            if len(starts) > 1 or starts[0]:
                fits = (fits[:, None] + starts * row_stride).ravel()
            places = np.arange(column * ROWS, (column := column + count) * ROWS)
            runs = [count, stride, 1, row_stride, row_stride]
            if count > 1 and row_stride == count * stride:
                runs = [1, 0, count, row_stride, stride]
                places = places.reshape(count, ROWS).T.ravel()
            long = SIZE * count > abs(row_stride) > CACHE_BYTES / (n * kind.width)
            self._arrays += [fits, places]
            records += [
                _copy(kind, stored_type(array)).address,
                fits.ctypes.data,
                places.ctypes.data,
            ]
            records += [*runs, ROWS * row_stride * long]

        self.fits, weighted = len(fits), int(data.weights is not None)
        header = [_read(kind).address, tile.ctypes.data, n, self.fits, values, weighted]
        header += [width - 1 - values - weighted, model.omit, len(records) // RECORD]
        self._plan = np.array(header + records, np.int64)
        self.address = self._plan.ctypes.data
