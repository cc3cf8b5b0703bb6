"""``from_keras``."""
