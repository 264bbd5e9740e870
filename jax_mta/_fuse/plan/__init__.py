"""Decides which kernels compute a graph, and what stays with XLA.

A *region* is the connected elementwise work of one leaf. Reductions divide the program into
*stages*, and a region's work in one stage is a *pass* over its arrays. A pass's code is a
*variant*, and the passes of a stage form *groups* that each share one generated kernel.
"""
