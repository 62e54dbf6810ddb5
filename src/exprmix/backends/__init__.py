"""The protocols through which the solver reads counts, and their implementations."""

from exprmix.backends.protocol import Backend


def get_backend() -> Backend:
    """Return the default back end: numba kernels on the CPU."""
    from exprmix.backends.numba.chunk import NumbaBackend  # the other back ends must import without numba

    return NumbaBackend()
