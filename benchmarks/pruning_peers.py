"""Other ways to prune a layer, written from their papers' descriptions.

Weights are outputs by inputs. `pattern` is None or (N, M).
"""

import numpy as np
from scipy.linalg import get_lapack_funcs

_BLOCK = 128


def _largest(scores, share, pattern, axis):
    """The mask of the N largest in each M, or else of a `share` along an axis or in all."""
    if pattern:
        runs, count = scores.reshape(-1, pattern[1]), pattern[0]
    else:
        runs = scores.reshape(1, -1) if axis is None else scores
        count = round(share * runs.shape[1])
    mask = np.zeros(runs.shape, bool)
    np.put_along_axis(mask, np.argpartition(runs, -count, axis=1)[:, -count:], True, axis=1)
    return mask.reshape(scores.shape)


def magnitude(weights, gram, sparsity, pattern):
    """Keep each layer's largest weights."""
    return [W * _largest(np.abs(W), 1 - sparsity, pattern, None) for W in weights]


def wanda(weights, gram, sparsity, pattern):
    """Sun et al., 2023: for each output, keep the largest of weight times the input's norm."""
    norms = np.sqrt(gram.diagonal()).astype(np.float32)
    return [W * _largest(np.abs(W) * norms, 1 - sparsity, pattern, 1) for W in weights]


def sparsegpt(weights, gram, sparsity, pattern):
    """Frantar and Alistarh, 2023, with blocks of 128 inputs and a damping of 1%.

    Layers with the same inputs share the factor, as they share psfit's.
    """
    damped = gram.astype(np.float32)
    damped.flat[:: len(gram) + 1] += 0.01 * gram.diagonal().mean()
    # With the inputs reversed, one factorisation and one triangular inverse give the upper
    # Cholesky factor of the inverse.
    potrf, trtri = get_lapack_funcs(("potrf", "trtri"), (damped,))
    lower = trtri(potrf(damped[::-1, ::-1], lower=True)[0], lower=True)[0]
    upper = np.ascontiguousarray(lower[::-1, ::-1])
    return [_swept(W.T.copy(), upper, sparsity, pattern).T for W in weights]


def _swept(W, upper, sparsity, pattern):
    """Prune the rows of W, which are inputs, in turn. Later ones make up for each."""
    for first in range(0, len(W), _BLOCK):
        last = first + _BLOCK
        block, factor = W[first:last], upper[first:last, first:last]
        pivots, errors = factor.diagonal()[:, None], np.empty_like(block)
        kept = np.empty(block.shape, bool)
        if not pattern:
            kept = _largest(np.abs(block / pivots), 1 - sparsity, None, None)
        for i in range(len(block)):
            if pattern and i % pattern[1] == 0:
                run = slice(i, i + pattern[1])
                kept[run] = _largest(np.abs(block[run] / pivots[run]).T, 0, pattern, 1).T
            errors[i] = block[i] * ~kept[i] / pivots[i]
            block[i] *= kept[i]
            block[i + 1 :] -= np.outer(factor[i, i + 1 :], errors[i])
        W[last:] -= upper[first:last, last:].T @ errors
    return W


def greedy(W, gram, count):
    """Optimal brain surgeon on each output: remove the cheapest weight and refit the others
    exactly, until `count` are left.
    """
    pruned, whole = np.array(W, np.float64), np.linalg.inv(gram)
    for w in pruned:
        inverse, gone = whole.copy(), np.zeros(len(w), bool)
        for _ in range(len(w) - count):
            costs = w**2 / np.where(gone, 1, inverse.diagonal())
            j = np.where(gone, np.inf, costs).argmin()
            column, gone[j] = inverse[j] / inverse[j, j], True
            w -= w[j] * column
            inverse -= np.outer(inverse[j], column)
        w[gone] = 0
    return pruned
