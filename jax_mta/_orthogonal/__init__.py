"""Orthogonalizes Muon's matrices: in stacks of one shape, and each on one device."""
