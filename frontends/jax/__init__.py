"""``scan``: ``jax.lax.scan`` on rnnl."""
