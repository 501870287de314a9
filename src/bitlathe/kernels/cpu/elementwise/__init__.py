"""Elementwise kernels, and the parts of them that other generators share."""
