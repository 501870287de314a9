"""Private. Whole models: convert, report, checkpoints."""
