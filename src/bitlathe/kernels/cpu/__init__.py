"""Generators of CPU kernels. The files here make up the matmul; CONTRIBUTING.md maps them."""
