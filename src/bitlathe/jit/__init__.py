"""Private. The vector builder, its targets, the kernel cache and launch. Knows no operator."""
