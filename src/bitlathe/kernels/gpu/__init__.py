"""Triton kernels. `candidates.py` lists them, and imports Triton only when one is chosen."""
