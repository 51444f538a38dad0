"""Options that are the same for all fits."""

import dataclasses
import numbers
import operator
from typing import Any, TypeAlias

import numpy as np

from manyfit._backends import backend_of
from manyfit._data import Operand
from manyfit._inputs.arguments import argument
from manyfit._inputs.arrays import Argument, is_integer, is_lazy
from manyfit._tree import Array


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer that is known now, not {value!r}") from None
    if number < least or isinstance(value, bool):
        raise ValueError(f"{name} must be an integer of at least {least}, not {value}")
    return number


@dataclasses.dataclass(frozen=True)
class HAC:
    """Newey-West covariance: Bartlett weights, no prewhitening and no small-sample factor.

    >>> import manyfit as mf
    >>> mf.line([1, 2, 3, 4, 5], [2, 3, 5, 4, 8], cov_type=mf.HAC(1)).slope_stderr.round(3)
    np.float64(0.19)
    """

    lags: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "lags", whole_number("lags", self.lags, 0))


@dataclasses.dataclass(frozen=True, eq=False)
class Cluster:
    """Cluster-robust covariance, with the small-sample factors of R's `vcovCL`.

    `codes` are integers from 0 that are laid out as `weights` are. A negative code removes its
    row. `num_groups` is needed only for codes that are traced by JAX. In `formula`, `codes` is
    the name of a column of any type.
    """

    codes: Any
    num_groups: int | None = None

    def __post_init__(self) -> None:
        if self.num_groups is not None:
            object.__setattr__(self, "num_groups", whole_number("num_groups", self.num_groups, 1))


@dataclasses.dataclass(frozen=True, eq=False)
class TwoWayCluster:
    """Covariance that is robust to clusters of two kinds, as R's `vcovCL` gives on two columns.

    `a` and `b` are each what `Cluster` takes, or a `Cluster`.
    """

    a: Any
    b: Any


@dataclasses.dataclass(frozen=True)
class AR1:
    """The classic covariance at the effective sample size n (1 - ρ) / (1 + ρ).

    ρ is the lag-1 autocorrelation of the residuals, as in Santer et al. (2008).
    """


CovType: TypeAlias = str | HAC | AR1 | Cluster | TwoWayCluster


def check_cov_type(cov_type: Any) -> None:
    named = isinstance(cov_type, str) and cov_type in ("classic", "HC0", "HC1", "HC2", "HC3")
    if not named and not isinstance(cov_type, HAC | AR1 | Cluster | TwoWayCluster):
        raise ValueError(
            "cov_type must be 'classic', 'HC0' to 'HC3', HAC(lags), AR1(), Cluster(codes) or "
            f"TwoWayCluster(a, b), not {cov_type!r}"
        )


def ways_of(cov_type: Any) -> list[Cluster]:
    """Each kind of cluster."""
    if isinstance(cov_type, TwoWayCluster):
        return [c if isinstance(c, Cluster) else Cluster(c) for c in (cov_type.a, cov_type.b)]
    return [cov_type] if isinstance(cov_type, Cluster) else []


def with_ways(cov_type: CovType, ways: list[Cluster]) -> CovType:
    return TwoWayCluster(*ways) if len(ways) == 2 else ways[0] if ways else cov_type


def lags_of(cov_type: Any) -> int | None:
    """How far apart rows may be and still pair up, if their order matters."""
    return 1 if isinstance(cov_type, AR1) else cov_type.lags if isinstance(cov_type, HAC) else None


def checked_weight_type(weight_type: Any, weights: Any, cov_type: CovType) -> str:
    if not isinstance(weight_type, str) or weight_type not in ("relative", "frequency", "absolute"):
        raise ValueError(
            f"weight_type must be 'relative', 'frequency' or 'absolute', not {weight_type!r}"
        )
    if weight_type != "relative" and weights is None:
        raise ValueError(f"weight_type={weight_type!r} needs weights")
    if weight_type == "frequency" and lags_of(cov_type) is not None:
        raise ValueError("frequency weights give the rows no order: repeat them for HAC or AR1")
    if weight_type == "absolute" and not (isinstance(cov_type, str) and cov_type == "classic"):
        raise ValueError("absolute weights state the errors' variances: drop cov_type")
    return weight_type


def omits(nan_policy: Any) -> bool:
    if not isinstance(nan_policy, str) or nan_policy not in ("propagate", "omit"):
        raise ValueError(f"nan_policy must be 'propagate' or 'omit', not {nan_policy!r}")
    return nan_policy == "omit"


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def tail_of(level: Any) -> Any:
    """1 - level, before it is rounded to the working precision."""
    if isinstance(level, numbers.Real) or backend_of(level).is_concrete(level):
        if np.ndim(level) or isinstance(level, str) or not 0 < float(level) < 1:
            raise ValueError(
                f"level must be one number between 0 and 1, such as 0.95, not {level!r}"
            )
        return 1 - float(level)
    return 1 - level


def codes_argument(name: str, value: Any) -> Argument:
    """Integer codes, with -1 for a null."""
    cure = "number them from 0, as np.unique(labels, return_inverse=True)[1] does, or use formula"
    if isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value):
        cure += " with the name of one column, which may combine several"
    try:
        codes = argument(name, value)
    except TypeError as error:
        raise TypeError(f"{name} must be integer codes: {cure}") from error
    values, _, missing = codes.operand
    if isinstance(values, np.ndarray) and (values.dtype == bool or not values.size):
        values = values.astype(np.intp)
    if not is_integer(values.dtype):
        raise TypeError(f"{name} must be integer codes, not {values.dtype}: {cure}")
    if isinstance(values, np.ndarray):
        values = values.astype(np.intp, copy=False)
        values = values if missing is None else np.where(missing, -1, values)
    return codes._replace(operand=Operand(values))


def code_range(name: str, codes: Array) -> tuple[int, int]:
    """The least and the greatest code. This waits for the device."""
    if is_lazy(codes):
        cure = "compute it first" + ", or pass num_groups" * (name != "absorb")
        raise TypeError(f"{name} is a Dask array: {cure}")
    backend = backend_of(codes)
    if not backend.is_concrete(codes):
        raise ValueError(f"{name} is traced, so its range is unknown: pass num_groups")
    if 0 in codes.shape:
        return 0, -1
    with backend.immediately():
        return int(backend.xp.min(codes)), int(backend.xp.max(codes))
