"""Hungarian matching: the cheapest one-to-one assignment of queries to labels."""

from boxwright.errors import require
from boxwright.ops.dispatch import Data, as_floats, empty, is_tensor, run, uses_triton

_MAX_ON_GPU = 16_384  # queries or labels; a problem's state lives in one block's registers


def assign(cost: Data) -> Data:
    """(B, queries, labels) costs -> (B, labels): the query of each label, or -1.

    A cost that is not finite rules its pair out. As many labels as possible get a query, and
    among such assignments the total cost is least. On a GPU it never waits for the host.
    """
    cost = cost.detach() if is_tensor(cost) else as_floats(cost)[0]
    require(cost.ndim == 3, f"cost must have shape (B, queries, labels), not {tuple(cost.shape)}")
    (by_label,) = as_floats(cost.swapaxes(1, 2))
    require(
        not uses_triton(by_label) or max(by_label.shape[1:]) <= _MAX_ON_GPU,
        f"on a GPU, assign takes up to {_MAX_ON_GPU} queries and labels, not {tuple(cost.shape)}",
    )
    queries = empty(by_label, by_label.shape[:2], "int64")
    run("assign", by_label, queries)
    return queries
