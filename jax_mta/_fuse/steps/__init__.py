"""Finds the optimizer in a step's finished jaxpr, and fuses only that.

`hook` gets the jaxpr when JAX is about to lower it. `slicing` picks the optimizer's equations by
their marks and the `lineage` of their arrays, `outlining` moves them into jaxprs of their own, and
`rewriting` makes those programs, with what `buffers` knows of who may overwrite what.
"""
