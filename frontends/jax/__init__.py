"""``scan``: ``jax.lax.scan`` on rnnl."""

from rnnl.frontends.shared.packages import require, require_release

require_release(require("jax", "rnnl.frontends.jax"), (0, 9), "rnnl.frontends.jax")

from rnnl.frontends.jax.scanning import scan  # noqa: E402

__all__ = ["scan"]
