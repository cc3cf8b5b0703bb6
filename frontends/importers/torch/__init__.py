"""``from_torch``."""
