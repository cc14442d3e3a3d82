"""The graph: what a spec computes for one class of arguments, as array nodes over symbolic sizes."""
