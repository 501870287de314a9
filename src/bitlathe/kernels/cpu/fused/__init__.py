"""The steps of a compiled plan. Each is a hashable description that generates one function.

evaluate   expressions as vector code       loop      pointwise work and row reductions
product    linear layers with an epilogue   attention, convolution, pooling
control    steps that run or guard other steps
"""
