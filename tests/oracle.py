"""Every statistic by its textbook formula, in 100 digits, on the values as they are stored."""

from decimal import Decimal, localcontext

import numpy as np

DIGITS = 100


def decimals(values):
    values = np.asarray(values)
    if values.dtype == object:
        return values
    return np.array([Decimal(v) for v in values.ravel().tolist()], object).reshape(values.shape)


def inverse(matrix):
    k = len(matrix)
    work = np.hstack([matrix, decimals(np.eye(k, dtype=int))])
    for j in range(k):
        row = work[j] / work[j, j]
        work = work - work[:, j, None] * row
        work[j] = row
    return work[:, k:]


def _solved(A, y, w, penalty=0):
    M = inverse((A.T * w) @ A + penalty)
    b = M @ ((A.T * w) @ y)
    return M, b, y - A @ b, w * ((A @ M) * A).sum(1)


def _r2(y, e, w):
    return 1 - w @ e**2 / (w @ (y - w @ y / w.sum()) ** 2)


def _meat(scores, h, k, cov_type, lags, codes):
    n = Decimal(len(h))
    if cov_type == "HAC":
        distance = np.abs(np.subtract.outer(*[np.arange(len(h))] * 2))
        return scores.T @ (decimals(np.maximum(lags + 1 - distance, 0)) / (lags + 1)) @ scores
    if cov_type == "cluster":
        totals = np.array([scores[codes == g].sum(0) for g in np.unique(codes)])
        return totals.T @ totals * len(totals) / (len(totals) - 1) * (n - 1) / (n - k)
    factor = {"HC0": 1, "HC1": n / (n - k), "HC2": 1 / (1 - h), "HC3": 1 / (1 - h) ** 2}[cov_type]
    return (scores.T * factor) @ scores


def _inference(A, y, w, cov_type="classic", lags=0, codes=None, L=None):
    (n, k), (M, b, e, h) = A.shape, _solved(A, y, w)
    rss, r2 = w @ e**2, _r2(y, e, w)
    V = M * rss / (n - k)
    if cov_type != "classic":
        V = M @ _meat(A * (w * e)[:, None], h, k, cov_type, lags, codes) @ M

    def wald(L):
        return (L @ b) @ inverse(L @ V @ L.T) @ (L @ b) / len(L)

    stderr, centred = np.sqrt(np.diag(V)), A - w @ A / w.sum()
    loglik = sum(v.ln() for v in w) / 2 - n * (1 + (2 * Decimal(np.pi) * rss / n).ln()) / 2
    sequence = [w @ _solved(A[:, :j], y, w)[2] ** 2 for j in range(1, k + 1)]
    return {
        "params": b,
        "stderr": stderr,
        "tvalue": b / stderr,
        "cov": V,
        "rss": rss,
        "r2": r2,
        "tss": rss / (1 - r2),
        "rse": (rss / (n - k)).sqrt(),
        "loglik": loglik,
        "r2_adj": 1 - (1 - r2) * (n - 1) / (n - k),
        "vif": (np.diag(M) * (w @ centred**2))[1:],
        "anova_ss": -np.diff(sequence),
        "f": wald(decimals(np.eye(k, dtype=int)[1:])),
        "wald": wald(decimals(np.eye(k, dtype=int) if L is None else L)),
        # How far apart the standard errors of contrasts are, relative to their classic ones.
        "spread": (np.trace(V @ inverse(M)) * np.trace(M @ inverse(V))).sqrt(),
        "odds": (h / (1 - h)).max(),
    }


def _influence(A, y, w):
    (n, k), (_, _, e, h) = A.shape, _solved(A, y, w)
    errors, ones = e * np.sqrt(w), w / w
    rss, centred = errors @ errors, errors - errors.sum() / n
    standard = errors / np.sqrt(rss / (n - k) * (1 - h))
    student = standard * np.sqrt((n - k - 1) / (n - k - standard**2))
    m2, m3, m4 = ((centred**power).sum() / n for power in (2, 3, 4))
    return {
        "residuals": e,
        "fitted": y - e,
        "leverage": h,
        "rstandard": standard,
        "rstudent": student,
        "dffits": student * np.sqrt(h / (1 - h)),
        "odds": (h / (1 - h)).max(),
        "cooks": standard**2 * h / (k * (1 - h)),
        "durbin_watson": (np.diff(errors) ** 2).sum() / rss,
        "breusch_pagan": n * _r2(errors**2, _solved(A, errors**2, ones)[2], ones),
        "jarque_bera": n * (m3**2 / m2**3 + (m4 / m2**2 - 3) ** 2 / 4) / 6,
    }


def _ridge(A, y, w, alpha):
    _, b, e, h = _solved(A, y, w, decimals(np.diag([0] + [alpha] * (A.shape[1] - 1))))
    return {
        "params": b,
        "rss": w @ e**2,
        "r2": _r2(y, e, w),
        "df_effective": h.sum(),
        "odds": (h / (1 - h)).max(),
        "loo_mse": w @ (e / (1 - h)) ** 2 / len(y),
    }


def _public(formulas):
    def values(X, y, weights=None, along=None, **options):
        """With `along`, directions for X, y and the weights, the derivatives in that direction."""
        given = [X.reshape(len(y), -1), y, np.ones(len(y)) if weights is None else weights]

        def at(step):
            moved = [decimals(a) for a in given]
            if step:
                moved = [
                    a + step * decimals(d).reshape(a.shape)
                    for a, d in zip(moved, along, strict=True)
                ]
            return formulas(
                np.hstack([decimals(np.ones((len(y), 1))), moved[0]]), *moved[1:], **options
            )

        with localcontext(prec=DIGITS):
            found = at(0)
            if along is not None:
                step = Decimal("1e-40")
                found = {name: (moved - found[name]) / step for name, moved in at(step).items()}
        return {name: np.asarray(value, float) for name, value in found.items()}

    return values


inference, influence, ridge = map(_public, (_inference, _influence, _ridge))
