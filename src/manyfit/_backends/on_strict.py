"""array-api-strict: the eager plan without the indexing that the standard lacks."""

import math
from typing import Any

import array_api_strict as xp
import numpy as np

from manyfit._backends.base import Backend, Reduction, neutral_of
from manyfit._data import Index
from manyfit._tree import Array, Shape


class StrictBackend(Backend):
    float32 = xp.float32

    def __init__(self, device: Any) -> None:
        super().__init__(xp, device)
        defaults = xp.__array_namespace_info__().default_dtypes(device=device)
        self.default_float, self.default_int = defaults["real floating"], defaults["indexing"]

    def true_places(self, mask: Array) -> Array:
        return self.xp.nonzero(mask)[0]

    def index(self, values: Array, key: tuple[Any, ...]) -> Array:
        while key and isinstance(key[-1], slice) and key[-1] == slice(None):
            key = key[:-1]
        if not key or not all(hasattr(part, "ndim") for part in key):
            return values[(*key, ...)]
        return self.gather(values, tuple(at % n for at, n in zip(key, values.shape, strict=False)))

    def _flat_places(self, shape: Shape, index: tuple[Array, ...]) -> Array:
        places = xp.zeros(1, dtype=self.default_int, device=self.device)
        for size, at in zip(shape, index, strict=False):
            places = places if size == 1 else places * size + at
        return places

    def gather(self, values: Array, index: Index) -> Array:
        if index is None:
            return values
        lead, core = values.shape[: len(index)], values.shape[len(index) :]
        places, flat = self._flat_places(lead, index), xp.reshape(values, (math.prod(lead), *core))
        return xp.reshape(xp.take(flat, xp.reshape(places, (-1,)), axis=0), (*places.shape, *core))

    def scatter(self, target: Array, index: tuple[Array, ...], values: Array) -> Array:
        lead, core = target.shape[: len(index)], target.shape[len(index) :]
        source, found = self._last_of_each(self._flat_places(lead, index), math.prod(lead))
        moved = xp.take(values, xp.minimum(source, values.shape[0] - 1), axis=0)
        found = xp.reshape(found, (*lead, *[1] * len(core)))
        return xp.where(found, xp.reshape(moved, target.shape), target)

    def _last_of_each(self, places: Array, size: int) -> tuple[Array, Array]:
        """For each number below `size`, its last position in `places`, and whether it has one."""
        wanted, order = xp.arange(size, device=self.device), xp.argsort(places, stable=True)
        last = xp.searchsorted(xp.take(places, order), wanted, side="right") - 1
        source = xp.take(order, xp.maximum(last, 0))
        return source, xp.take(places, source) == wanted

    def segment_reduce(
        self, values: Array, codes: Array, count: int, reduction: Reduction = "sum"
    ) -> Array:
        merge = xp.add if reduction == "sum" else xp.maximum
        neutral, order = neutral_of(xp, reduction, values.dtype), xp.argsort(codes, stable=True)
        codes, values = xp.take(codes, order), xp.take(values, order, axis=-1)
        for step in (2**i for i in range((codes.shape[0] - 1).bit_length())):
            earlier = xp.where(codes[step:] == codes[:-step], values[..., :-step], neutral)
            values = xp.concat([values[..., :step], merge(values[..., step:], earlier)], axis=-1)
        last, found = self._last_of_each(codes, count)
        return xp.where(found, xp.take(values, last, axis=-1), neutral)

    def to_host(self, values: Array) -> Any:
        return np.from_dlpack(xp.asarray(values, device=xp.Device("CPU_DEVICE")))
