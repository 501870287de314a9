"""Choosing the codes, scales and offsets that stand for a float weight with the least error."""
