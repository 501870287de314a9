"""A model on disk. docs/checkpoints.md describes the files."""
