"""Traces a plan as calls of generated kernels."""
