import os

# The slowest sweeps take a sample unless this is set, as `make test-all` does.
THOROUGH = bool(os.environ.get("BITLATHE_THOROUGH"))
