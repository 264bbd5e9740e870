"""Optax's signatures, state and scalars. Import the public names from `jax_mta`."""
