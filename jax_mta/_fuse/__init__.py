"""Turns the jaxpr of any update into generated multi-tensor kernels. See docs/fuse.md."""
