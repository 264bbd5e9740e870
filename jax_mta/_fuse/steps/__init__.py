"""`fuse` around a whole training step: finds the optimizer's part of it, and fuses that."""
