"""The Optax transformations, and the notes by which they share one pass."""
