"""Generated BLAS: level 1 over chunks of vectors, and GEMM on the matmul driver."""
