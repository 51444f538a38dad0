"""The result of `sums`."""

import dataclasses
from typing import Any, NamedTuple

from manyfit import _linalg as la
from manyfit._backends import Backend, backend_of
from manyfit._data import Model
from manyfit._inputs.arguments import argument, complete
from manyfit._inputs.arrays import on_backend
from manyfit._inputs.labels import same_labels
from manyfit._inputs.shapes import check_broadcast
from manyfit._kernels import for_size
from manyfit._layouts.merge import Partial
from manyfit._lstsq.pieces import added
from manyfit._models import summed
from manyfit._results.base import Labels, Result, with_ndim
from manyfit._results.fit import Fit
from manyfit._results.ridge_fit import RidgeFit
from manyfit._tree import Array, tree_map


@dataclasses.dataclass(frozen=True)
class Options:
    """What pieces have to agree on."""

    model: Model
    weighted: bool
    #: Whether the number of groups came from the codes, so that a piece may lack the last ones.
    open_ended: bool = False


class Summed(NamedTuple):
    partial: Partial
    #: 1, unless leaves were added one by one, as `psum` would, or the count of rows overflowed.
    intact: Array

    @classmethod
    def of(cls, partial: Partial) -> "Summed":
        return cls(partial, backend_of(partial.scale).xp.ones_like(partial.scale[..., 0]))

    def checked(self) -> Partial:
        nobs, _, invalid, _ = counts = self.partial.counts
        broken = la.cast(self.intact != 1, nobs.dtype)
        invalid = broken if invalid is None else invalid + broken
        return self.partial._replace(counts=counts._replace(negative_weights=invalid))


def _added(backend: Backend, _: None, first: Summed, second: Summed) -> Summed:
    if first.intact.shape != second.intact.shape:
        # Zeros are the sums of no rows, once their scale is one that any other outweighs.
        count = max(first.intact.shape[0], second.intact.shape[0])
        first, second = (
            _padded(backend, own, count - own.intact.shape[0]) for own in (first, second)
        )
    total = added(backend, first.partial, second.partial)
    intact = (first.intact == 1) & (second.intact == 1) & (total.counts.nobs >= 0)
    return Summed(total, la.cast(intact, total.scale.dtype))


def _padded(backend: Backend, own: Summed, count: int) -> Summed:
    (partial, intact), xp = tree_map(lambda a: la.pad(a, count, 0), own), backend.xp
    scale = xp.maximum(partial.scale, la.precision(xp, intact.dtype).smallest)
    new = la.arange(backend, intact.shape[0]) >= own.intact.shape[0]
    return Summed(partial._replace(scale=scale), xp.where(new, 1.0, intact))


def _fit(backend: Backend, model: Model, tree: Summed) -> Any:
    return summed.classic(backend, model, tree.checked())


def _ridge(backend: Backend, model: Model, tree: Summed, alpha: Array) -> Any:
    ndim = max(alpha.ndim, tree.intact.ndim)
    alpha = with_ndim(la.cast(alpha, model.dtype), alpha.ndim, ndim)
    return summed.ridge_of(backend, model, with_ndim(tree.checked(), tree.intact.ndim, ndim), alpha)


class Sums(Result):
    """The cross-products of some rows, in doubled precision. Their size does not depend on those.

    `a + b` is the `Sums` of both sets of rows, and `sum(pieces)` that of many.
    """

    __slots__ = ()
    _tree: Summed

    @property
    def _anchor(self) -> Array:
        return self._tree.intact

    @property
    def _options(self) -> Options:
        return self._labels.encoder

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the parameters."""
        return self._labels.names

    @property
    def nobs(self) -> Array:
        """The number of retained rows."""
        return la.export(la.copy(self._tree.partial.counts.nobs))

    def _check_like(self, other: "Sums") -> None:
        def traits(own: Sums) -> dict[str, Any]:
            (model, weighted, open_ended), keys = vars(own._options).values(), own._labels.keys
            return {
                "columns": own.names,
                "intercept": model.intercept,
                "dtypes": str(model.dtype),
                "nan_policy": "omit" if model.omit else "propagate",
                "weights": model.weight_type if weighted else None,
                "batch shapes": ("groups",) if open_ended and len(own.shape) == 1 else own.shape,
                "labels": keys is not None and keys.labelled,
                "groups": own._tree.partial.counts.negative_weights is not None,
            }

        ours, theirs = traits(self), traits(other)
        for name in (name for name in ours if ours[name] != theirs[name]):
            raise ValueError(
                f"sums with different {name} cannot be added: {ours[name]} and {theirs[name]}"
            )
        keys = [
            own.frame.rows()
            for own in (self._labels.keys, other._labels.keys)
            if own and own.labelled
        ]
        if keys and not same_labels(*keys):
            raise ValueError("the responses of these sums have different labels: order them alike")

    def __add__(self, other: "Sums") -> "Sums":
        if not isinstance(other, Sums):
            return NotImplemented
        self._check_like(other)
        tree = backend_of(self._anchor, other._anchor).run(
            _added, None, None, self._tree, other._tree
        )
        # A column may be stored as integers in one piece, and as floats where it has gaps.
        model = self._options.model
        model = model._replace(exact=tuple(map(min, model.exact, other._options.model.exact)))
        keys = self._labels.keys if self.keys is not None else None
        options = dataclasses.replace(self._options, model=model)
        return Sums(tree, self._labels._replace(encoder=options, keys=keys))

    def __radd__(self, other: Any) -> "Sums":
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def _run(self, function: Any, backend: Backend, *more: Any) -> tuple[Any, Labels]:
        if backend.on_host:
            backend = for_size(backend, 8 * self._tree.partial.scale.size * self._options.model.k)
        tree = backend.run(function, self._options.model, None, self._tree, *more)
        return tree, self._labels._replace(encoder=None)

    def fit(self) -> Fit:
        """The fit of `ols` or `grouped` to all the rows, with classic standard errors."""
        return Fit(*self._run(_fit, self._backend))

    def ridge(self, alpha: Any) -> RidgeFit:
        """The fit of `ridge` to all the rows, without `loo_mse`."""
        penalty = complete(argument("alpha", alpha))
        check_broadcast([f"alpha {penalty.shape}", "the sums"], [penalty.shape, self.shape])
        backend = backend_of(self._anchor, penalty.values)
        alpha = on_backend(backend, penalty.operand, self._options.model.dtype).values
        tree, labels = self._run(_ridge, backend, alpha)
        return RidgeFit(
            tree, labels if tree.status.shape == self.shape else labels._replace(keys=None)
        )

    def __repr__(self) -> str:
        return f"<Sums: {', '.join(self.names)}; shape {self.shape}>"
