"""Reads the MLIR around a call while it is lowered: who makes, owns and reads its operands."""
