"""`fuse` around a whole training step: finds the optimizer in its jaxpr, and fuses only that.

`decorator` traces the step. `slicing` picks the optimizer's equations by the `lineage` of their
arrays, `outlining` moves them into jaxprs of their own, and `rewriting` makes those programs.
"""
