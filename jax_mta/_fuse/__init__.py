"""Compiles the jaxpr of any update into generated multi-tensor kernels. See docs/fuse.md.

Code leaves `marks` while it is traced. `steps` finds them in the finished jaxpr, and makes the
optimizer a `Program`, which is one primitive that holds a jaxpr. When JAX lowers that,
`reading` turns the jaxpr into a `Graph`, `plan` decides which kernels compute that graph, and
`kernels` emits their calls.
"""
