"""``compile=True``: a user's step as one primitive."""
