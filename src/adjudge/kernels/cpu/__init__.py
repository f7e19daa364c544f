"""The tuned CPU kernels: Numba functions over explicit vectors."""
