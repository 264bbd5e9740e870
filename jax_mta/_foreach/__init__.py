"""What runs the list operations of `jax_mta.foreach`."""
