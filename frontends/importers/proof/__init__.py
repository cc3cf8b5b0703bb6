"""Shows that an imported Model computes what its source does."""
