"""Scales for the rows and columns of a cone program, whatever units it was written in.

The program is ``min v'Pv/2 + q'v`` with ``b - Av`` in a product of cones. Following Curtis and
Reid, the logarithms of the scales minimise the sum of the squared logarithms of the scaled
entries, so a change of units changes the scales and leaves the scaled program as it is.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from psfit.kernels.arrays import Floats, Indices, Mask

# Entries of A have weight 1 in the fit. These decide only what A leaves open: q and b, a bound
# that zero meets (it may be far from binding), and the guess that shared entries are alike.
_WEAK, _LOOSE, _ALIKE, _RIDGE = 1e-2, 1e-5, 1e-7, 1e-9
# An entry this far below the largest of its row and of its column says nothing about units.
_NEGLIGIBLE = 1e-4
# Beside a 1, that holds only for a rounding error.
_ROUNDING = 1e-14


@dataclass(frozen=True, eq=False)
class ConeData:
    """A cone program as CVXPY hands it to Clarabel."""

    P: Any
    q: Floats
    A: Any
    b: Floats
    #: CVXPY's record of the cones: equalities first, then inequalities, then the others.
    dims: Any
    #: The first column of each CVXPY variable, and the columns that agents share.
    starts: Indices
    shared: Indices


class Scaling:
    """Column j has the scale ``columns[j] * size**degrees[j]``, where `size` is that of a solution.

    Rows of one cone share a scale. But ``|z|^2 <= u w``, which reaches the solver as a
    second-order cone in ``(u + w, u - w, 2z)``, has one each for u and w, and their mean for z.
    And the argument z of a logarithm, ``t <= y log(z / y)``, has its own, which shifts t.
    """

    def __init__(self, data: ConeData) -> None:
        self._data, dims = data, data.dims
        self._n_linear = dims.zero + dims.nonneg
        lengths = [1] * self._n_linear + [*dims.soc, *(n * (n + 1) // 2 for n in dims.psd)]
        lengths += [3] * (dims.exp + len(dims.p3d))
        lengths += [len(powers) + 1 for powers in getattr(dims, "pnd", ())]
        firsts = np.cumsum([0, *lengths[:-1]])
        self._leader = np.repeat(firsts, lengths)
        self._find_logarithms(firsts[self._n_linear + len(dims.soc) + len(dims.psd) :][: dims.exp])
        self._rotate(firsts[self._n_linear :][: len(dims.soc)])

        rows = np.arange(len(data.b))
        has_terms, has_constant = np.diff(self._A.indptr) > 0, self._b != 0
        #: Constants in CVXPY's own cones, bounds that zero meets, and those that it does not.
        self._structural = has_constant & ~has_terms & (rows >= self._n_linear)
        self._loose = has_terms & (self._b > 0) & (rows >= dims.zero) & (rows < self._n_linear)
        self._forcing = has_constant & has_terms & ~self._loose
        self._fit()

        proportional = abs(self._A) * np.where(self.degrees < 1.5, self.columns, 0.0)
        reach = _row_maxima(proportional)
        sizes = np.abs(self._b) / np.where(reach > 0, reach, np.nan)
        #: The size that the constraints force, and that of the tightest of the other bounds.
        self.forced = float(np.nanmax(sizes[self._forcing], initial=0.0))
        self.tightest = float(np.nanmin(sizes[self._loose], initial=np.inf))
        #: Whether size 1 means anything. It does not if the program looks the same at all sizes.
        self.has_size = bool((has_constant & has_terms).any() or (data.P.nnz and data.q.any()))

    def at(self, size: float) -> tuple[Floats, Any, Any, Floats]:
        """The columns' scales D, a map T that keeps the cones, and ``T A D`` and ``T b``."""
        columns = self.columns * size**self.degrees
        A = sparse.csr_array(self._A * columns)
        largest = np.zeros(len(self._b))
        own = np.maximum(_row_maxima(abs(A)), np.abs(self._b))
        np.maximum.at(largest, self._leader, np.where(self._between, 0.0, own))
        rows = np.exp(-(self._sharing @ np.log(np.where(largest > 0, largest, 1.0))))
        t = self._logarithms
        shift = rows[t] * np.log(rows[t + 2] / rows[t]), (t, t + 1)
        back = sparse.csr_array(self._unturn * rows) + sparse.csr_array(shift, self._turn.shape)
        return columns, back @ self._turn, back @ A, back @ self._b

    def _find_logarithms(self, firsts: Indices) -> None:
        """The exponential cones whose first row is a variable that is used just once elsewhere."""
        A = self._data.A
        uses = np.bincount(A.indices, minlength=A.shape[1]) + (self._data.q != 0)
        firsts = firsts[np.diff(A.indptr)[firsts] == 1]
        self._logarithms = firsts[uses[A.indices[A.indptr[firsts]]] == 2]
        self._leader[self._logarithms + 2] = self._logarithms + 2

    def _rotate(self, firsts: Indices) -> None:
        """Rewrite the first two rows of a second-order cone as u and w, where that is sparser."""
        data, m = self._data, len(self._data.b)
        whole = sparse.hstack([data.A, sparse.csr_array(data.b[:, None])], format="csr")
        firsts = firsts[np.bincount(self._leader, minlength=m)[firsts] > 2]
        one, two = whole[firsts], whole[firsts + 1]
        counts = [np.diff(part.indptr) for part in (one, two, one + two, one - two)]
        u = firsts[(counts[2] + counts[3] < counts[0] + counts[1]) & (counts[2] * counts[3] > 0)]
        w, rows = u + 1, np.arange(m)

        def matrix(values: Floats, i: Indices, j: Indices) -> Any:
            return sparse.csr_array((values, (i, j)), shape=(m, m))

        signs = np.where(np.isin(rows, w), -1.0, 1.0)
        self._turn = matrix(np.r_[signs, np.ones(2 * len(u))], np.r_[rows, u, w], np.r_[rows, w, u])
        self._unturn = self._turn * np.where(np.isin(rows, np.r_[u, w]), 0.5, 1.0)
        self._A, self._b = sparse.csr_array(self._turn @ data.A), self._turn @ data.b
        self._A.eliminate_zeros()
        self._leader[w] = w
        self._between = np.isin(self._leader, u) & (rows != self._leader)
        #: Maps the logarithms of the cones' scales to those of the rows'.
        self._sharing = matrix(
            np.full(2 * m, 0.5),
            np.r_[rows, rows],
            np.r_[self._leader, self._leader + self._between],
        )

    def _fit(self) -> None:
        data, (m, n) = self._data, self._A.shape
        # The unknowns: columns, cones, each variable's part of P, the objective, a shared entry.
        count = n + m + len(data.starts) + 2
        unknown = sparse.eye_array(count, format="csr")
        rows, parts = self._sharing @ unknown[n : n + m], np.arange(n + m, count - 2)

        def misfit(terms: Any, values: Floats) -> tuple[Any, Floats]:
            return terms.T @ terms, -(terms.T @ np.log(np.abs(values)))

        def less(which: Indices, other: int, sign: float = 1.0) -> Any:
            return unknown[which] - sign * unknown[np.full(len(which), other)]

        def constants(which: Mask) -> tuple[Any, Floats]:
            return misfit(rows[np.flatnonzero(which)], self._b[which])

        i, j, values = _telling_entries(self._A)
        entries, diagonal = rows[i] + unknown[j], data.P.diagonal()
        curved, sloped = np.flatnonzero(diagonal), np.flatnonzero(data.q)
        part = parts[np.searchsorted(data.starts, curved, side="right") - 1]
        firm = [
            (1.0, misfit(entries, values)),
            (1.0, misfit(2 * unknown[curved] + unknown[part], diagonal[curved])),
            (1.0, constants(self._structural)),
            (_RIDGE, misfit(unknown, np.ones(count))),
        ]
        weak = [
            (_WEAK, misfit(less(parts, count - 2), np.ones(len(parts)))),
            (_WEAK, misfit(less(sloped, count - 2, -1.0), data.q[sloped])),
            (_WEAK, constants(self._forcing)),
            (_LOOSE, constants(self._loose)),
            (_ALIKE, misfit(less(data.shared, count - 1), np.ones(len(data.shared)))),
        ]
        logs = _solved([*firm, *weak])
        self.columns = np.exp(logs[:n])
        #: How well each column's entries agree on its scale: their root mean squared misfit.
        squares = np.bincount(j, (entries @ logs + np.log(values)) ** 2, n)
        self.scatter = np.sqrt(squares / np.maximum(np.bincount(j, minlength=n), 1))

        # The degrees say how the fit moves when the shared entries are made e times as large.
        growth = misfit(unknown[data.shared], np.full(len(data.shared), 1 / np.e))
        still = [(weight, (normal, 0 * right)) for weight, (normal, right) in firm]
        still += [(_LOOSE * weight, (normal, 0 * right)) for weight, (normal, right) in weak]
        self.degrees = np.round(4 * _solved([*still, (1e6, growth)])[:n]) / 4


def _solved(terms: list[tuple[float, tuple[Any, Floats]]]) -> Floats:
    """The solution of a weighted sum of normal equations."""
    normal, right = (sum(weight * pair[side] for weight, pair in terms) for side in range(2))
    factor = splu(sparse.csc_array(normal), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.0)
    return factor.solve(right)


def _telling_entries(A: Any) -> tuple[Indices, Indices, Floats]:
    """Rows, columns and magnitudes of all but the negligible entries, such as rounding errors."""
    entries = A.tocoo()
    i, j, values = entries.row, entries.col, np.abs(entries.data)
    # A bound on one entry, or a 1 that CVXPY has put in, is no yardstick for the data.
    is_data = (values != 1) & (np.diff(A.indptr)[i] > 1)
    by_row, by_column = np.zeros(A.shape[0]), np.zeros(A.shape[1])
    floors = values * np.where(is_data, _NEGLIGIBLE, _ROUNDING)
    np.maximum.at(by_row, i, floors)
    np.maximum.at(by_column, j, floors)
    kept = ~is_data | (values > np.minimum(by_row[i], by_column[j]))
    return i[kept], j[kept], values[kept]


def _row_maxima(matrix: Any) -> Floats:
    return matrix.max(axis=1).toarray().ravel()
