"""Counted work, which stands in for the clock so that results repeat.

A unit is about a nanosecond on one core. Prices depend on the global problem only, never on how
many ranks or threads share it.
"""

from psfit.problems.problem import ProblemSummary

# A request that is made from Python, and one from compiled code.
_REQUEST, _COMPILED_REQUEST = 60_000, 500
_MULTIPLY_ADD = 0.06
_STREAMED_ENTRY = 0.2
_LOSS_ROW, _RISK_ROW = 5, 2
# A guess at one call of a user's gradient, which each Hessian row or diagonal entry costs.
_USERS_GRADIENT = 3_000
# Below this size a sparse matrix counts as dense, so that both forms take the same route.
_SMALL_MATRIX = 2_000_000


class Work:
    """A running total, and the price of each operation."""

    def __init__(self, problem: ProblemSummary) -> None:
        # With the Gram matrix at hand, any number of rows costs the least.
        n, p = problem.n_samples if problem.gram is None else 1, len(problem.ridge)
        self.spent = 0.0
        # Small problems all cost the same, so that weights and repeated rows take the same route.
        rows = max(n, 64)
        #: Rows of a dense column that costs as much as an average column here.
        self.height = rows
        if n * p > _SMALL_MATRIX:
            self.height = min(rows, 5 * problem.entries // p + 1)
        #: The loss of every row, reading one column, and one entry of a Hessian.
        self.per_evaluation = _COMPILED_REQUEST + _LOSS_ROW * rows * problem.n_outputs
        self.per_evaluation += _LOSS_ROW * rows * bool(problem.n_parameters)
        self.per_column = 2 * _STREAMED_ENTRY * self.height if n else _USERS_GRADIENT
        self.per_entry = _MULTIPLY_ADD * self.height + 1
        #: What risk sets add to an entry of the diagonal.
        self.per_diagonal = 0 if problem.separable else _RISK_ROW * rows
        self.per_evaluation += 4 * self.per_diagonal

    def product_cost(self, left: int, right: int) -> float:
        """The price of a `left` x `right` block of the Hessian."""
        return _REQUEST + self.per_entry * left * right + self.per_column * (left + right) / 2

    def product(self, left: int, right: int) -> None:
        """Count a block of the Hessian."""
        self.spent += self.product_cost(left, right)

    def evaluation_cost(self, columns: int) -> float:
        """The price of the loss and its gradient on some columns."""
        return _REQUEST + self.per_evaluation + self.per_column * columns

    def evaluation(self, columns: int) -> None:
        """Count the loss and its gradient on some columns."""
        self.spent += self.evaluation_cost(columns)
