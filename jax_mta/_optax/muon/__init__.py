"""The parts of Muon. Its factories are in `optimizers`, and its products in `_orthogonal`."""
