"""Plain PyTorch on any device: the oracle for generated code, and the last candidate."""
