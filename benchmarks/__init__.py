"""Run with `python -m benchmarks`. docs/benchmarks.md gives the method and the figures."""
