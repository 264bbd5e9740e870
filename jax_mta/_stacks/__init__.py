"""Runs a function of whole matrices on stacks of them, which the devices share out."""
