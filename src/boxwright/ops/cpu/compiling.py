"""How the CPU kernels are compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba


def _compiled(function: Callable[..., Any], **options: Any) -> Any:
    jit = partial(numba.njit, nogil=True, error_model="numpy", **options)
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # neither the installation nor the user's cache folder can be written
        return jit()(function)


kernel: Any = _compiled
# Its sums may be taken in any order, so that they vectorise.
vector_kernel: Any = partial(_compiled, fastmath={"reassoc", "contract"})
