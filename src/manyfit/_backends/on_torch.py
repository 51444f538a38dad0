"""PyTorch: NumPy or CuPy works on the tensors' memory, and PyTorch on whatever has a derivative."""

import copy
import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from manyfit._backends import torch_namespace, with_kernels
from manyfit._backends.base import Backend, Reduction, neutral_of
from manyfit._backends.segments import sum_in_lanes
from manyfit._backends.torch_autograd import Anywhere, Call, Inverse, Product, is_plain
from manyfit._data import Index
from manyfit._tree import Array, Tree, leaves, tree_map

FEW_COLUMNS = 6
_NUMPY_TYPES = {torch.float32: np.dtype(np.float32), torch.float64: np.dtype(np.float64)}


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def _add(rows: Array, codes: Array, count: int) -> Array:
    return rows.new_zeros((count, *rows.shape[1:])).index_add(0, codes, rows)


def _tensors(trees: Any) -> list[Array]:
    return [leaf for leaf in leaves(trees) if isinstance(leaf, torch.Tensor)]


class TorchBackend(Backend):
    differentiable = True
    float32, default_int = torch.float32, torch.int64
    _wanted: list[Array]

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch_namespace, device)
        self.default_float = torch.float64 if has_float64(device) else torch.float32
        #: Tensors that are not plain cannot be written to, so they take no blocks.
        self._in_blocks, self._whole = self, copy.copy(self)
        self._whole.blocked, self._whole.block_bytes = False, math.inf
        self._whole._in_blocks, self._whole._whole = self, self._whole

    @property
    def float_for_integers(self) -> torch.dtype:
        return self.default_float if torch.get_default_dtype() == torch.float64 else self.float32

    def _borrower(self, elements: int) -> Backend | None:
        """The back end whose kernels can run on this device's memory."""
        if self.device.type == "cpu":
            borrower = copy.copy(with_kernels(elements))
        elif self.device.type == "cuda" and torch.version.cuda and importlib.util.find_spec("cupy"):
            from manyfit._backends.on_cupy import CupyBackend

            borrower = CupyBackend.on_stream(
                self.device.index, torch.cuda.current_stream(self.device)
            )
        else:
            return None
        borrower.differentiable = True
        return borrower

    def _run_plain(self, function: Callable[..., Tree], options: Any, *trees: Any) -> Tree:
        borrower = self._borrower(sum(tensor.numel() for tensor in _tensors(trees)))
        if borrower is None:
            with torch.no_grad():
                return function(self._in_blocks, options, *trees)

        def lent(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return _NUMPY_TYPES[leaf] if isinstance(leaf, torch.dtype) else leaf
            leaf = leaf.float() if leaf.dtype == torch.bfloat16 else leaf
            return borrower.xp.from_dlpack(leaf.detach().resolve_neg())

        def returned(array: Array) -> Array:
            array = borrower.xp.asarray(array)
            # PyTorch has neither negative strides nor read-only tensors.
            usable = min(array.strides, default=0) >= 0 and getattr(array.flags, "writeable", True)
            return torch.from_dlpack(array if usable else array.copy())

        with borrower.immediately():
            options, trees = tree_map(lent, (options, trees))
            return tree_map(returned, borrower.run(function, options, None, *trees))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(
        self, function: Callable[..., Tree], options: Any, ndim: int | None, *trees: Any
    ) -> Tree:
        if all(map(is_plain, _tensors(trees))):
            return self._run_plain(function, options, *trees)
        return function(self._whole, options, *trees)

    def run_blocked(
        self,
        function: Callable[..., Tree],
        options: Any,
        ndim: int | None,
        *trees: Any,
        tangent: Callable[..., Tree] | None = None,
    ) -> Tree:
        if self.blocked:
            return function(self, options, *trees)
        if tangent is None:
            return self.run(function, options, ndim, *trees)

        def changes(wanted: list[Array], *arguments: Any) -> Tree:
            backend = copy.copy(self)
            backend._wanted = wanted
            return tangent(backend, options, *arguments)

        plain = functools.partial(self._run_plain, function, options)
        return Call(plain, changes, trees, ndim)(*trees)

    def is_differentiated(self, *results: Array) -> bool:
        return any(result is array for result in results for array in self._wanted)

    def may_hold(self, mask: Array, wait: bool = False) -> bool:
        return not (wait or mask.is_cpu) or bool(
            mask.any() if is_plain(mask) else Anywhere.apply(mask)
        )

    def solve_linear(
        self, product: Callable[[Array], Array], solve: Callable[[Array], Array], values: Array
    ) -> Array:
        if self.blocked:
            return solve(values)
        # Each of Newton's steps, which are 0, makes one more order of derivatives exact.
        solution = Inverse.apply(solve, values)
        for _ in range(2):
            missed = values - product(solution)
            solution = solution + Inverse.apply(solve, missed - missed.detach())
        return solution

    def true_places(self, mask: Array) -> Array:
        return mask.nonzero()[:, 0]

    def apply_where(
        self, mask: Array, function: Callable[[Index], Tree], result: Tree, size: float
    ) -> Tree:
        if self.blocked:
            return super().apply_where(mask, function, result, size)
        return self.chosen(mask, function(None), result) if self.may_hold(mask, True) else result

    def stop_gradient(self, values: Tree) -> Tree:
        return tree_map(torch.Tensor.detach, values)

    def segment_reduce(
        self, values: Array, codes: Array, count: int, reduction: Reduction = "sum"
    ) -> Array:
        rows = values.movedim(-1, 0)
        if reduction == "max":
            start = rows.new_full((count, *rows.shape[1:]), neutral_of(self.xp, "max", rows.dtype))
            places = codes.reshape(-1, *[1] * (rows.ndim - 1)).expand_as(rows)
            return start.scatter_reduce(0, places, rows, "amax").movedim(0, -1)
        rows = rows.to(self.default_float) if rows.is_floating_point() else rows
        add = functools.partial(sum_in_lanes, self, _add) if rows.dtype == self.float32 else _add
        return add(rows, codes, count).movedim(0, -1).to(values.dtype)

    def matmul(self, a: Array, b: Array) -> Array:
        if a.shape[-1] == 1:
            return a * b
        if (
            a.ndim > 2
            and 1 in (a.shape[-2], b.shape[-1])
            and a.shape[-2] * b.shape[-1] <= FEW_COLUMNS
        ):
            # A library call for each fit would cost more than its arithmetic.
            return (a[..., None, :] * b.mT[..., None, :, :]).sum(-1)
        return Product.forward(a, b) if is_plain(a) and is_plain(b) else Product.apply(a, b)

    def to_host(self, values: Array) -> Any:
        return values.numpy(force=True)

    def is_concrete(self, values: Array) -> bool:
        return not isinstance(values, torch.Tensor) or is_plain(values.detach())
