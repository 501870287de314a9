"""Measuring speed and accuracy: the harness, the metrics and the benchmark suites."""
