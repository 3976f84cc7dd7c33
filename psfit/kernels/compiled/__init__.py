"""Numba kernels. `psfit.kernels.reference` documents what each computes."""

from psfit.kernels.compiled.counting import genotype_sums, sums_by_code
from psfit.kernels.compiled.dense import dense_moments, dense_products, dense_times
from psfit.kernels.compiled.leaps import leaps
from psfit.kernels.compiled.losses import logistic_rows, running_totals
from psfit.kernels.compiled.perspective import relax
from psfit.kernels.compiled.picking import gather, picked_times
from psfit.kernels.compiled.projection import bilinear_step, l0_proximal
from psfit.kernels.compiled.sparse import (
    sparse_gram,
    sparse_moments,
    sparse_times,
    sparse_transposed_times,
)
from psfit.kernels.compiled.thresholds import (
    above_threshold,
    advance,
    digit_counts,
    largest_in_runs,
    reflect,
)

__all__ = [
    "above_threshold",
    "advance",
    "bilinear_step",
    "dense_moments",
    "dense_products",
    "dense_times",
    "digit_counts",
    "gather",
    "genotype_sums",
    "l0_proximal",
    "largest_in_runs",
    "leaps",
    "logistic_rows",
    "picked_times",
    "reflect",
    "relax",
    "running_totals",
    "sparse_gram",
    "sparse_moments",
    "sparse_times",
    "sparse_transposed_times",
    "sums_by_code",
]
