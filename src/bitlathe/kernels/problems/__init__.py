"""What each operator's kernels are asked, and how they are called."""
