"""Compiles the jaxpr of any update into generated multi-tensor kernels. See docs/fuse.md.

`tracing` and `steps` make a `Program`, which is one primitive that holds a jaxpr. When JAX lowers
it, `reading` turns the jaxpr into a `Graph`, `plan` decides which kernels compute that graph, and
`kernels` emits their calls.
"""
