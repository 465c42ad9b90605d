"""Optimal assignment, by SciPy."""

import numpy as np

from boxwright.geometry import Array


def assign(costs: Array, out: Array) -> None:
    from scipy.optimize import linear_sum_assignment  # slow to import

    out[:] = -1
    for problem, queries in zip(costs, out, strict=True):
        finite = np.isfinite(problem)
        labels = np.flatnonzero(finite.any(axis=1))
        problem, finite = problem[labels].astype(np.float64), finite[labels]
        # A pair that is ruled out costs more than any set of real pairs.
        barred = 2 * (len(labels) + 1) * abs(problem).max(where=finite, initial=0) or 1
        rows, columns = linear_sum_assignment(np.where(finite, problem, barred))
        queries[labels[rows]] = np.where(finite[rows, columns], columns, -1)
