"""The search for the evenly spaced levels that fit blocks of weights best, in NumPy.

`c/grids.h` takes the same steps in the same order, and so gives the same bits.

1. Each sub-block tries several grids, whose ends lie near its extreme values. For each, the values
   are rounded to codes, and the grid is then fitted to those codes by least squares.
2. The block's largest step and offset fix its 16-bit units.
3. Each sub-block tries the whole multiples of those units on both sides of its best grid.
4. The units are fitted to the chosen multiples and codes, again by least squares.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from weightsmith.weights.tensor.dtypes import Array

# For each grid to try: by how many steps its first and its last level lie beyond the values.
Margins = tuple[tuple[float, float], ...]

_LARGEST_HALF = 65504
_TINY = 1e-30
_CHUNK = 1 << 15  # elements at a time, which keeps the temporary arrays in the cache


class Grid(NamedTuple):
    """What a quantised type can store.

    Codes that start at zero come with an offset. Signed ones have none, and their step has a sign.
    """

    size: int  # of a sub-block
    sub_blocks: int  # in a block
    lowest: int  # code
    highest: int
    margins: Margins
    largest_scale: int = 1

    @property
    def has_offsets(self) -> bool:
        return self.lowest == 0

    @property
    def reach(self) -> int:
        """The size up to which it can store any value."""
        if self.has_offsets:
            return _LARGEST_HALF * self.largest_scale
        return _LARGEST_HALF * self.largest_scale * self.highest


class GridFit(NamedTuple):
    """A weight is `unit * scale * code + offset_unit * offset`. Each has a row for each block."""

    codes: Array  # int8, for each weight
    scales: Array  # int8, for each sub-block
    offsets: Array
    units: Array  # float16, for each block
    offset_units: Array  # never positive in a block that has several sub-blocks

    @classmethod
    def empty(cls, grid: Grid, blocks: int) -> GridFit:
        return cls(
            np.empty((blocks, grid.sub_blocks * grid.size), np.int8),
            np.empty((blocks, grid.sub_blocks), np.int8),
            np.empty((blocks, grid.sub_blocks), np.int8),
            np.empty(blocks, np.float16),
            np.empty(blocks, np.float16),
        )


class _Levels(NamedTuple):
    """A grid for each sub-block, and its weighted squared error."""

    step: Array
    offset: Array
    error: Array


class _GridSums(NamedTuple):
    """Weighted sums over each sub-block, of its codes and of the rests that rounding leaves."""

    squares: Array  # code * code
    products: Array  # code * rest
    error: Array  # rest * rest
    codes: Array
    rests: Array


def fit_grid(grid: Grid, values: Array, weights: Array | None) -> GridFit:
    """`values` has a row for each block. `weights`, from 0 to 1, say how much each error counts."""
    if weights is None:
        weights = np.broadcast_to(np.float32(1), values.shape)
    fit, count = GridFit.empty(grid, len(values)), _CHUNK // values.shape[1]
    for start in range(0, len(values), count):
        rows = slice(start, start + count)
        with np.errstate(all="ignore"):
            parts = _GridSearch(grid, values[rows], weights[rows]).fit()
        for whole, part in zip(fit, parts, strict=True):
            whole[rows] = part
    return fit


class _GridSearch:
    """Its arrays are indexed by the place in a sub-block, the sub-block, and the block."""

    def __init__(self, grid: Grid, values: Array, weights: Array) -> None:
        self.grid = grid
        self.values = values.reshape(-1, grid.sub_blocks, grid.size).T.copy()
        self.weights = weights.reshape(-1, grid.sub_blocks, grid.size).T.copy()
        self.total_weight = _total(self.weights)

    def fit(self) -> GridFit:
        grid, best = self.grid, self.best_levels()
        if grid.sub_blocks == 1:
            unit, offset_unit = _to_half(best.step[0]), _to_half(best.offset[0])
            scales = offsets = np.ones_like(best.step)
        else:
            unit = self.unit_for(best.step)
            offset_unit = -self.unit_for(best.offset)
            scales, offsets = self.best_multiples(best, unit, offset_unit)
            unit, offset_unit = self.refitted_units(scales, offsets, unit, offset_unit)
        codes, _ = self.rounded(unit * scales, offset_unit * offsets)
        # Adding zero drops the sign of a zero, on which the back ends need not agree.
        return GridFit(
            codes.T.reshape(len(unit), -1), scales.T, offsets.T, unit + 0, offset_unit + 0
        )

    def rounded(self, step: Array, offset: Array) -> tuple[Array, Array]:
        """The nearest codes, and by how much each value exceeds its level."""
        shifted = self.values - offset
        codes = np.rint(np.clip(shifted * _inverse(step), self.grid.lowest, self.grid.highest))
        return codes, shifted - step * codes

    def sums(self, step: Array, offset: Array) -> _GridSums:
        codes, rests = self.rounded(step, offset)
        weighted_codes, weighted_rests = self.weights * codes, self.weights * rests
        return _GridSums(
            _total(weighted_codes * codes),
            _total(weighted_codes * rests),
            _total(weighted_rests * rests),
            _total(weighted_codes),
            _total(weighted_rests),
        )

    def refitted(self, step: Array, offset: Array) -> _Levels:
        """The best grid for the codes that this one gives.

        It fits a line to what rounding leaves. Sums of the values themselves would cancel.
        """
        squares, products, error, code_sum, rest_sum = self.sums(step, offset)
        if not self.grid.has_offsets:
            slope = products * _inverse(squares)
            return _Levels(step + slope, offset, error - slope * products)

        mean_code = code_sum / self.total_weight
        spread = squares - mean_code * code_sum
        slope = (products - mean_code * rest_sum) * _inverse(spread)
        slope = np.where(spread > squares * 1e-5, slope, 0)  # or else the spread is only noise
        shift = rest_sum / self.total_weight - slope * mean_code
        if self.grid.sub_blocks > 1:
            too_high = offset + shift > 0
            shift = np.where(too_high, -offset, shift)
            slope = np.where(too_high, (products - shift * code_sum) * _inverse(squares), slope)
        gain = slope * (2 * (products - shift * code_sum) - slope * squares)
        gain += shift * (2 * rest_sum - shift * self.total_weight)
        return _Levels(step + slope, offset + shift, error - gain)

    def best_levels(self) -> _Levels:
        grid = self.grid
        least, most = self.values.min(axis=0), self.values.max(axis=0)
        if grid.sub_blocks > 1 and grid.has_offsets:
            least = np.minimum(least, 0)
        peak = np.where(most > -least, most, least)
        zero = np.zeros_like(peak)
        best = _Levels(zero, zero, zero + np.inf)
        for below, above in np.array(grid.margins, np.float32):
            if grid.has_offsets:
                step = (most - least) / (grid.highest - below - above)
                trial = self.refitted(step, least - below * step)
            else:  # the largest value goes to the negative end, which has one more code
                trial = self.refitted(peak / (grid.lowest + below), zero)
            best = _better(best, trial)
        return _better(best, self.refitted(best.step, best.offset))

    def unit_for(self, numbers: Array) -> Array:
        # The smallest 16-bit floats are far apart. The addend rounds those up, so that all fit.
        return _to_half(np.abs(numbers).max(axis=0) / self.grid.largest_scale + 2.0**-25)

    def best_multiples(
        self, ideal: _Levels, unit: Array, offset_unit: Array
    ) -> tuple[Array, Array]:
        grid, largest = self.grid, self.grid.largest_scale
        smallest = 0 if grid.has_offsets else -largest
        mean = _total(self.weights * self.values) / self.total_weight
        mean_code = (mean - ideal.offset) * _inverse(ideal.step)
        zero = np.zeros_like(mean)
        best = _Levels(zero, zero, zero + np.inf)  # in units
        for side in -0.5, 0.5:
            scale = np.rint(np.clip(ideal.step * _inverse(unit) + side, smallest, largest))
            # The grid turns about the values' mean, so that it stays close to most of them.
            wanted = ideal.offset + (ideal.step - unit * scale) * mean_code
            for other_side in (-0.5, 0.5) if grid.has_offsets else (0,):
                offset = np.rint(np.clip(wanted * _inverse(offset_unit) + other_side, 0, largest))
                _, rests = self.rounded(unit * scale, offset_unit * offset)
                best = _better(best, _Levels(scale, offset, _total(self.weights * rests * rests)))
        return best.step, best.offset

    def refitted_units(
        self, scales: Array, offsets: Array, unit: Array, offset_unit: Array
    ) -> tuple[Array, Array]:
        """This matters most where a few weights count far more than the others."""
        sums = self.sums(unit * scales, offset_unit * offsets)
        # The normal equations: [[a, b], [b, c]] times the changes of the two units gives [p, q].
        a = _total(scales * scales * sums.squares)
        b = _total(scales * offsets * sums.codes)
        c = _total(offsets * offsets * self.total_weight)
        p, q = _total(scales * sums.products), _total(offsets * sums.rests)
        ratio = b * _inverse(c)
        new_unit = _to_half(unit + (p - ratio * q) * _inverse(a - ratio * b))
        change = new_unit - unit
        new_offset_unit = _to_half(np.minimum(offset_unit + (q - b * change) * _inverse(c), 0))
        shift = new_offset_unit - offset_unit
        gains = change * (2 * (p - shift * b) - change * a) + shift * (2 * q - shift * c) > 0
        return np.where(gains, new_unit, unit), np.where(gains, new_offset_unit, offset_unit)


def _better(best: _Levels, trial: _Levels) -> _Levels:
    wins = trial.error < best.error
    return _Levels(*(np.where(wins, new, old) for new, old in zip(trial, best, strict=True)))


def _total(terms: Array) -> Array:
    """The sum over the first axis, strictly in order."""
    total: Array = terms[0].copy()
    for term in terms[1:]:
        total += term
    return total


def _inverse(x: Array) -> Array:
    return np.where(np.abs(x) > _TINY, 1 / x, 0)


def _to_half(x: Array) -> Array:
    rounded: Array = np.clip(x, -_LARGEST_HALF, _LARGEST_HALF).astype(np.float16)
    return rounded.astype(np.float32)
