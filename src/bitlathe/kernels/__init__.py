"""The code behind each operator, and the choice among it.

An operator states what it is asked in `problems/`. Its table in `tables/` then picks the best of
`gpu/`, `cpu/` and `reference/`. `steps` and `expressions` describe generated code as data.
"""
