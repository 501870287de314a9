"""The kernels of `ops.elementwise`, and the parts of them that other generators share.

A plan's loops, in `fused/loop.py`, evaluate the same formulas but have a driver of their own. They
are generated for one expression and one kind of stride, and may reduce rows. An eager call must not
compile for each new layout, so here one `driver` makes any operand dense, packed nibbles included,
and calls a small body for the mode.
"""
