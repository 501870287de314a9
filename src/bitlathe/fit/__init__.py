"""Private. Choosing codes and scales."""
