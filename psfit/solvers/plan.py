"""The sizes and ridges of a path."""

from dataclasses import dataclass

from psfit.problems.digest import digest
from psfit.problems.sparsity import Sparsity


@dataclass(frozen=True)
class PathPlan:
    """Ascending sizes, and ridges in the order in which each starts from the last."""

    ks: list[int]
    l2s: list[float]
    #: The groups that the user has forced.
    n_forced: int = 0
    #: The part of the usual effort that each ridge gets.
    share: float = 1.0
    #: Whether the models are only to be scored, as a fold's are.
    draft: bool = False
    #: The part of a single fit's least search that each size gets.
    care: float = 1.0
    #: If without a ridge only the size with the least ``log(objective) + penalty`` is wanted.
    penalties: list[float] | None = None

    @property
    def key(self) -> str:
        """Its name in a checkpoint, which stored ones rely on."""
        return digest([self.ks, self.l2s, self.n_forced, self.share, self.draft])

    def limits(self, sparsity: Sparsity) -> list[int]:
        """The sizes within a set. Forced groups that are constant have left it, but still count."""
        return [min(k - self.n_forced + sparsity.n_forced, sparsity.k) for k in self.ks]
