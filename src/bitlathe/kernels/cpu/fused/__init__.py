"""The kernels of a compiled plan. Each is a hashable description that generates one function.

evaluate   expressions as vector code        affine    the same, multiplied out for convolutions
loop       pointwise work and row reductions indexing  its gathers and their checks
pooling    of channels-last images           moments   their means and variances
scans      running sums and sorting          control   steps that run other steps
"""
