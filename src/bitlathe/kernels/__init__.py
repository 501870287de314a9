"""Private. Kernels, and one best-first table of candidates for each operator."""
