"""The extension modules, the run-time compilers and their cache."""
