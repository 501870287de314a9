"""Recurrent layers: one native call runs every step of one direction, forward or backward.

Each thread owns a share of the hidden units, with all of their gates. It multiplies by the same
weights at every step, so they stay in its cache, and it applies the cell's formula to products that
never leave it. Only the new state crosses between threads, with one barrier for each product.
"""
