"""What can be wrong with one fit."""

import enum


class Status(enum.IntFlag):
    """The bits of a result's `status`. A fit with none of them is `ok`.

    >>> import manyfit as mf
    >>> mf.Status(int(mf.line([1, 1, 1], [1, 2, 4]).status))
    <Status.RANK_DEFICIENT: 4>
    """

    NONFINITE = 1
    """An infinity, or a NaN that was not omitted. Everything is NaN."""
    INVALID = 2
    """A negative weight or `alpha`, a fractional frequency, or a code out of range. All NaN."""
    RANK_DEFICIENT = 4
    """A column depends on earlier ones. Its statistics are NaN."""
    TOO_FEW_ROWS = 8
    """No degrees of freedom are left, or there are fewer rows than `min_obs`."""
    CONSTANT_Y = 16
    """All retained y are equal. R², r, F, t and p are NaN."""
    FULL_LEVERAGE = 32
    """HC2 or HC3 met a row of leverage 1. Inference is NaN."""
    DEGENERATE_COV = 64
    """A robust variance is negative, or only rounding noise. That term's inference is NaN."""
    NOT_CONVERGED = 128
    """Absorbing fixed effects failed. Everything is NaN."""


# Plain integers, which take the dtype of the array they meet.
NONFINITE = Status.NONFINITE.value
INVALID = Status.INVALID.value
RANK_DEFICIENT = Status.RANK_DEFICIENT.value
TOO_FEW_ROWS = Status.TOO_FEW_ROWS.value
CONSTANT_Y = Status.CONSTANT_Y.value
FULL_LEVERAGE = Status.FULL_LEVERAGE.value
DEGENERATE_COV = Status.DEGENERATE_COV.value
NOT_CONVERGED = Status.NOT_CONVERGED.value

# The solver stores TOO_FEW_ROWS only for a fit with no answer at all.
VOID = NONFINITE | INVALID | TOO_FEW_ROWS
# These are stored. Later bits are derived when the status is read.
PUBLIC = 63
# So the check can mark the fits that fail it with two bits that users never see.
NEEDS_RESIDUALS = 64
NEEDS_DOUBLED = 128
