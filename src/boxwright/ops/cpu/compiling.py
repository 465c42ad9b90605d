"""How the CPU kernels are compiled."""

import numba

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
# Its sums may be taken in any order, so that they vectorise.
vector_kernel = numba.njit(
    cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"}
)
