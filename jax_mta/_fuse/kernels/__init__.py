"""Emits a plan: traces the calls of its generated kernels, and the scalar work between them."""
