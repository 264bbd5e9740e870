"""Decides which kernels compute a graph, and what stays with XLA."""
