"""The planner: cuts a graph into kernels, each one pattern with formulas in its holes."""
