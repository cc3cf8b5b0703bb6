"""``scan``: ``jax.lax.scan`` on rnnl."""

from rnnl.frontends.shared.packages import require

require("jax", "rnnl.frontends.jax")

from rnnl.frontends.jax.scanning import scan  # noqa: E402

__all__ = ["scan"]
