"""A module per op: validation, the jax.numpy reference, and the call to its handler."""
