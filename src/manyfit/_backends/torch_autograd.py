"""PyTorch: how a function meets autograd and `torch.func`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import Function, forward_ad

from manyfit._tree import Array, leaves, tree_map

BLOCK_BYTES = 2**24


def is_plain(tensor: Array) -> bool:
    """Whether its memory is all there is to it: it has no derivative and is not mapped over."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return False
    detached = tensor.detach()
    unwrapped = torch.func.debug_unwrap(detached) is detached
    return unwrapped and forward_ad.unpack_dual(tensor).tangent is None


def refilled(skeleton: Any, arrays: Sequence[Any]) -> Any:
    remaining = iter(arrays)
    return tree_map(lambda _: next(remaining), skeleton)


class Anywhere(Function):  # type: ignore[misc]
    """Whether a mask holds anywhere, also across `vmap`, where one value must serve all."""

    @staticmethod
    def forward(mask: Array) -> Array:
        return mask.any()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Array) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Any, mask: Array) -> tuple[Array, None]:
        return Anywhere.apply(mask), None


class Product(Function):  # type: ignore[misc]
    """`a @ b` and its derivatives at full precision, whatever autocast and TF32 are set to."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Array, b: Array) -> Array:
        library = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
        lowered = library.matmul.fp32_precision in ("tf32", "bf16") and not a.is_mps
        with torch.autocast(a.device.type, enabled=False):
            # The setting is global, so changing it would affect other threads.
            return (a.double() @ b.double()).to(a.dtype) if lowered else a @ b

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Array) -> None:
        context.save_for_backward(*inputs)
        context.save_for_forward(*inputs)

    @staticmethod
    def backward(context: Any, pull: Array) -> tuple[Array, Array]:
        (a, b), wanted = context.saved_tensors, context.needs_input_grad
        return (
            Product.apply(pull, b.mT) if wanted[0] else None,
            Product.apply(a.mT, pull) if wanted[1] else None,
        )

    @staticmethod
    def jvp(context: Any, a_change: Array, b_change: Array) -> Array:
        a, b = context.saved_tensors
        return Product.apply(a_change, b) + Product.apply(a, b_change)


class Inverse(Function):  # type: ignore[misc]
    """A symmetric linear function, which is its own derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(solve: Callable[[Array], Array], values: Array) -> Array:
        return solve(values).detach()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Array) -> None:
        context.solve = inputs[0]

    @staticmethod
    def backward(context: Any, pull: Array) -> tuple[None, Array]:
        return None, Inverse.apply(context.solve, pull)

    @staticmethod
    def jvp(context: Any, _: None, change: Array) -> Array:
        return Inverse.apply(context.solve, change)


class Call:
    """`function(*trees)` and its `tangent(wanted outputs, result, trees, their tangents)`."""

    def __init__(
        self,
        function: Callable[..., Any],
        tangent: Callable[..., Any],
        trees: Any,
        ndim: int | None,
    ) -> None:
        self._function, self._tangent, self.ndim = function, tangent, ndim
        self._inputs, self._outputs = tree_map(lambda _: True, trees), None

    def __call__(self, *trees: Any) -> Any:
        outputs = ClosedForm.apply(self, *leaves(trees))
        return refilled(self._outputs, outputs)

    def run(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        result = self._function(*refilled(self._inputs, inputs))
        self._outputs = tree_map(lambda _: True, result)
        return tuple(leaves(result))

    def changes(
        self, saved: Sequence[Array], tangents: Sequence[Array], wanted: Any
    ) -> list[Array]:
        """Of each output, or None. `saved` are the inputs and then the outputs."""
        result, found = refilled(self._outputs, saved[len(tangents) :]), []

        def collect(value: Any, change: Any) -> None:
            if isinstance(value, tuple):
                for pair in zip(value, change or [None] * len(value), strict=True):
                    collect(*pair)
            elif value is not None:
                found.append(change if change is None else change.expand_as(value))

        trees, tangents = (refilled(self._inputs, arrays) for arrays in (saved, tangents))
        collect(result, self._tangent(wanted, result, trees, tangents))
        return found

    def pulled_back(
        self, saved: Sequence[Array], pulls: Any, wanted: Sequence[bool]
    ) -> list[Array]:
        """The transpose of `changes`."""
        pulled = [saved[len(wanted) + i] for i, pull in enumerate(pulls) if pull is not None]

        def linear(tangents: dict[int, Array]) -> dict[int, Array]:
            changes = self.changes(saved, [tangents.get(i) for i in range(len(wanted))], pulled)
            used = {i: c for i, c in enumerate(changes) if c is not None and pulls[i] is not None}
            # `vjp` refuses a function without outputs.
            return used or {-1: 0 * next(iter(tangents.values())).sum()}

        zeros = {i: saved[i].new_zeros(()).expand_as(saved[i]) for i, w in enumerate(wanted) if w}
        used, transposed = torch.func.vjp(linear, zeros)
        found = transposed({i: pulls[i] if i >= 0 else used[i] for i in used})[0]
        return [found.get(i) for i in range(len(wanted))]


def _joined(like: Array, parts: Sequence[Array]) -> Array:
    if parts[0] is None:
        return None
    return torch.cat(list(parts)) if len(like) > 1 else sum(parts[1:], parts[0])


class ClosedForm(Function):  # type: ignore[misc]
    """A `Call`, whose backward pass is the transpose of its tangent."""

    @staticmethod
    def forward(call: Call, *inputs: Array) -> tuple[Array, ...]:
        return call.run(inputs)

    @staticmethod
    def setup_context(context: Any, inputs: Any, outputs: Any) -> None:
        context.call = inputs[0]
        context.set_materialize_grads(False)
        context.save_for_backward(*inputs[1:], *outputs)
        context.save_for_forward(*inputs[1:], *outputs)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Array) -> tuple[Array, ...]:
        saved = context.saved_tensors
        pairs = zip(
            saved[len(tangents) :], context.call.changes(saved, tangents, saved), strict=True
        )
        return tuple(
            torch.zeros_like(value) if change is None and value.is_floating_point() else change
            for value, change in pairs
        )

    @staticmethod
    def backward(context: Any, *pulls: Array) -> tuple[Array, ...]:
        call, saved, wanted = context.call, context.saved_tensors, context.needs_input_grad[1:]
        fits = step = max(map(len, saved)) if call.ndim else 1
        if (
            call.ndim
            and saved[0].is_cpu
            and all(len(pull) == fits for pull in pulls if pull is not None)
        ):
            # The many temporaries of a block stay in the cache.
            size = max(array.nbytes for array in saved if len(array) == fits)
            step = max(fits * BLOCK_BYTES // max(size, 1), 2)
        if step >= fits:
            return None, *call.pulled_back(saved, pulls, wanted)

        def cut(arrays: Any, start: int) -> Any:
            return tree_map(lambda a: a[start : start + step] if len(a) > 1 else a, tuple(arrays))

        parts = [
            call.pulled_back(cut(saved, at), cut(pulls, at), wanted) for at in range(0, fits, step)
        ]
        return None, *map(_joined, saved, zip(*parts, strict=True))

    @staticmethod
    def vmap(info: Any, axes: Any, call: Call, *inputs: Array) -> Any:
        """One more batch axis, which an unmapped operand shares."""
        pairs = zip(inputs, axes[1:], strict=True)
        arrays = [array[None] if axis is None else array.movedim(axis, 0) for array, axis in pairs]
        if call.ndim is None:
            each = ([a[i % len(a)] for a in arrays] for i in range(info.batch_size))
            results = zip(*(ClosedForm.apply(call, *own) for own in each), strict=True)
            return tuple(map(torch.stack, results)), 0
        outputs = ClosedForm.apply(call, *arrays)
        axes = tuple(0 if len(array) == info.batch_size else None for array in outputs)
        return tuple(
            a[0] if axis is None else a for a, axis in zip(outputs, axes, strict=True)
        ), axes
