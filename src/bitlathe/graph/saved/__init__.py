"""Graphs on disk, so that a second process traces nothing.

keys       a digest of all that a trace depended on
encoding   graphs as JSON
store      the files, beside the kernel cache
"""


class UnsavableError(Exception):
    """Something has no description that would mean the same in another process."""
