"""Generated BLAS: level 1 over chunks of vectors, and GEMM around the tile of `linear`."""
