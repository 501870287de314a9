"""Turning Python generators into running machine code. It knows no operator.

A generator writes LLVM IR through the vector `builder`, for one of `targets/`. `compiler` and
`cache` make that machine code, and `launch` runs it on torch's threads.
"""
