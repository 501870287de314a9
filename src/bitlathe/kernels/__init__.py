"""Private. `tables/` chooses among `gpu/`, `cpu/` and `reference/` for one of `problems/`."""
