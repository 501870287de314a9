"""One best-first table of candidates for each operator."""
