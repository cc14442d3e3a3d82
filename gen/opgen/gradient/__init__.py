"""Gradients: one more graph, for the same planner and templates."""
