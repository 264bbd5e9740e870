"""Reads a program's jaxpr into a graph: `reader` does, with the help of the others."""
