"""The parts of SOAP: its state, its work on matrices, and its step."""
