"""Calls that XLA splits itself, on a mesh whose shardings are known only when it compiles."""
