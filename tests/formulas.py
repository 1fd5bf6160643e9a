"""Every merge method in plain float64 NumPy, by sorting and looping, to test the engine against.

Each takes the base, the models, and the parameters. `masks` stands for the random draws.
"""

from itertools import combinations

import numpy as np
from numpy.linalg import norm


def ranked(x, first, last):
    """True at the elements from rank `first` to before `last`, largest magnitude first."""
    mask = np.zeros(x.size, bool)
    mask[np.argsort(-np.abs(x), axis=None, kind="stable")[first:last]] = True
    return mask.reshape(x.shape)


def _largest(x, i, p):
    return ranked(x, 0, max(1, int(p["density"][i] * x.size)))


def _band(x, i, p):
    kept = int(p["density"][i] * x.size)
    top = min(int(p.get("gamma", 0.01) * x.size), x.size - kept)
    return ranked(x, top, top + kept)


def _drawn(x, i, p):
    return p["masks"][i]


def _voted(parts, weights, voices, average):
    sign = np.where(sum(v * x for v, x in zip(voices, parts, strict=True)) >= 0, 1, -1)
    agree = [np.sign(v * x) == sign for v, x in zip(voices, parts, strict=True)]
    total = sum(a * w * x for a, w, x in zip(agree, weights, parts, strict=True))
    divisor = sum(a * w for a, w in zip(agree, weights, strict=True))
    return total / np.where(divisor == 0, 1, divisor) if average else total


def _task_vectors(mask, vote, normalize, rescale):
    def merge(base, models, **p):
        parts = []
        for i, model in enumerate(models):
            delta = model - base
            part = delta * mask(delta, i, p) if mask else delta
            if p.get("rescale_by") == "density":
                part = part / p["density"][i]
            elif p.get("rescale", rescale) and min(abs(delta).sum(), abs(part).sum()) >= 1e-7:
                part = part * abs(delta).sum() / abs(part).sum()
            parts.append(part)
        weights, average = p["weight"], p.get("normalize", normalize)
        if vote:
            total = _voted(parts, weights, weights, average)
        else:
            total = np.tensordot(weights, parts, 1) / (sum(weights) if average else 1)
        return base + p.get("lambda_", 1) * total

    return merge


def linear(base, models, weight, normalize=True):
    return np.tensordot(weight, models, 1) / (sum(weight) if normalize else 1)


def _arc(x, y, t, limit):
    cosine = np.vdot(x, y) / (norm(x) * norm(y) or 1)
    if abs(cosine) > limit:
        return (1 - t) * x + t * y
    angle = np.arccos(cosine)
    return (np.sin((1 - t) * angle) * x + np.sin(t * angle) * y) / np.sin(angle)


def slerp(base, models, t):
    return _arc(base, models[0], t, 0.9995)


def _along(axis, function, tensors):
    """Apply a function of vectors to each line along an axis."""
    moved = [np.moveaxis(np.atleast_1d(x), axis, -1) for x in tensors]
    lines = zip(*(x.reshape(-1, x.shape[-1]) for x in moved), strict=True)
    result = np.reshape([function(*line) for line in lines], moved[0].shape)
    return np.moveaxis(result, -1, axis).reshape(tensors[0].shape)


def nuslerp(base, models, weight, nuslerp_flatten=True, nuslerp_row_wise=False):
    base = 0 if base is None else base
    deltas = [model - base for model in models]

    def arc(x, y):
        return _arc(x, y, weight[1] / sum(weight), 1 - 1e-12)

    if nuslerp_flatten:
        return base + arc(*deltas)
    return base + _along(0 if nuslerp_row_wise else -1, arc, deltas)


def multislerp(base, models, weight):
    base = 0 if base is None else base
    deltas, weights = [model - base for model in models], np.array(weight) / sum(weight)
    lengths = np.array([norm(delta) for delta in deltas])
    mean = np.tensordot(weights / (lengths + 1e-8), deltas, 1)
    return base + mean / (norm(mean) or 1) * (weights @ lengths)


def karcher(base, models, max_iter=10):
    units = [model / norm(model) for model in models]
    point = sum(units) / norm(sum(units))
    for _ in range(max_iter):
        step = np.zeros_like(point)
        for unit in units:
            cosine = np.clip(np.vdot(point, unit), -1, 1)
            if abs(cosine) < 1 - 1e-12:
                step += np.arccos(cosine) * (unit - cosine * point) / np.sqrt(1 - cosine**2)
        step /= len(units)
        if norm(step) < 1e-5:
            break
        point = np.cos(norm(step)) * point + np.sin(norm(step)) * step / norm(step)
    return point * np.mean([norm(model) for model in models])


def model_stock(base, models, filter_wise=False):
    def stock(*deltas):
        pairs, k = combinations(deltas, 2), len(deltas)
        c = np.mean([np.vdot(x, y) / max(norm(x) * norm(y), 1e-6) for x, y in pairs])
        divisor = 1 + (k - 1) * c
        return np.mean(deltas, axis=0) * (k * c / divisor if abs(divisor) >= 1e-6 else 0)

    deltas = [model - base for model in models]
    return base + (_along(-1, stock, deltas) if filter_wise else stock(*deltas))


def nearswap(base, models, t):
    return base + np.clip(models[0] - base, -t, t)


def arcee_fusion(base, models):
    def divergence(x, y):
        p, q = np.exp(x) / np.exp(x).sum(), np.exp(y) / np.exp(y).sum()
        return np.full(x.shape, (p * np.log(p / q)).sum())

    score = abs(models[0] - base) * _along(-1, divergence, [models[0], base])
    low, median, high = np.quantile(score, [0.25, 0.5, 0.75], method="lower")
    return np.where(score >= median + 1.5 * (high - low), models[0], base)


def sce(base, models, select_topk=1.0):
    deltas = np.array([model - base for model in models])
    if select_topk < 1:
        variance = np.asarray(deltas.var(axis=0))
        deltas = deltas * ranked(variance, 0, int(select_topk * np.count_nonzero(variance)))
    energies = np.array([np.mean(delta**2) for delta in deltas])
    equal = np.ones(len(deltas))
    return base + _voted(deltas, energies if energies.sum() >= 1e-6 else equal, equal, True)


def ramplus_tl(base, models, epsilon=1e-5, r=0.1, alpha=0.2):
    deltas = np.array([model - base for model in models])
    changed = abs(deltas) > epsilon
    count, total = changed.sum(axis=0), np.zeros_like(base)
    for delta, own in zip(deltas, changed, strict=True):
        unique, shared = own & (count == 1), own & (count > 1)
        boost = 1 + r * min(shared.sum() / max(unique.sum(), 1), alpha)
        total = total + delta * (unique * boost + shared / np.maximum(count, 1))
    return base + total


FORMULAS = {
    "linear": linear,
    "task_arithmetic": _task_vectors(None, vote=False, normalize=False, rescale=False),
    "ties": _task_vectors(_largest, vote=True, normalize=True, rescale=False),
    "dare_linear": _task_vectors(_drawn, vote=False, normalize=False, rescale=True),
    "dare_ties": _task_vectors(_drawn, vote=True, normalize=False, rescale=True),
    "breadcrumbs": _task_vectors(_band, vote=False, normalize=False, rescale=False),
    "breadcrumbs_ties": _task_vectors(_band, vote=True, normalize=False, rescale=False),
    "della": _task_vectors(_drawn, vote=True, normalize=True, rescale=True),
    "della_linear": _task_vectors(_drawn, vote=False, normalize=False, rescale=True),
    "slerp": slerp,
    "nuslerp": nuslerp,
    "multislerp": multislerp,
    "karcher": karcher,
    "model_stock": model_stock,
    "nearswap": nearswap,
    "arcee_fusion": arcee_fusion,
    "sce": sce,
    "ram": lambda base, models, epsilon=1e-5: ramplus_tl(base, models, epsilon, r=0),
    "ramplus_tl": ramplus_tl,
    "passthrough": lambda base, models, scale=1: models[0] * scale,
}
