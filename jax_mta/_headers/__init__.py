"""Writes the C++ in ffi/rules from the rules in Python. Only `make rules` and a test use it."""
