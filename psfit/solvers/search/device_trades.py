"""A run of trades on a large tableau, which goes to the GPU for its length."""

from collections.abc import Callable

from psfit.solvers.search.tableau import Tableau

# On a smaller tableau, a GPU's launches would take longer than the host's arithmetic.
_LEAST_ENTRIES = 500_000


def suits_device(tableau: Tableau) -> bool:
    """Whether there is a GPU, and the tableau is large and free of groups, bounds and
    redundant columns."""
    sparsity = tableau.sparsity
    return (
        tableau.model.oracle.problem.device.is_gpu
        and tableau.size * len(tableau.r) >= _LEAST_ENTRIES
        and tableau.size == len(tableau.groups)
        and sparsity.box is None
        and not sparsity.grouped
    )


def trade_on_device(tableau: Tableau, go_on: Callable[[], bool]) -> None:
    """Make the trades that `Descent` would, in place and for the same counted work.

    Each waits for the device once. While `go_on` is asked, only the tableau's members and
    objective are up to date.
    """
    model, oracle = tableau.model, tableau.model.oracle
    device, size, width = oracle.problem.device, tableau.size, len(tableau.r)
    on_host = tableau.A, tableau.H, tableau.b, tableau.r, tableau.d
    arrays = [device.put(array) for array in on_host]
    active, floor = device.put(tableau.active), device.put(tableau.floor)
    # A bound on the run, since rounding could make it cycle; the host carries on from there.
    for _ in range(size):
        if not go_on():
            break
        slots, slack = device.put(tableau.removable_slots()), oracle.tolerance(tableau.objective)
        fall, column, slot = device.get(device.kernels.best_trade(*arrays, floor, slots, slack))
        if column < 0:
            break
        column, slot, leaver = int(column), int(slot), int(tableau.active[int(slot)])
        device.kernels.pivot_out(*arrays, active, size, slot)
        device.kernels.pivot_in(*arrays, active, size - 1, column, device.put(model.row(column)))
        tableau.active[slot], tableau.active[size - 1] = tableau.active[size - 1], column
        floor[leaver] = tableau.floor[leaver] = model.expansion.floor[leaver]
        floor[column] = tableau.floor[column] = float("inf")
        tableau.groups ^= {leaver, column}
        tableau.objective -= float(fall)
        for members in (size, size - 1, 2 * size):  # the scan and the two pivots
            oracle.work.move(members, width)
    for target, array in zip(on_host, arrays, strict=True):
        target[...] = device.get(array)
