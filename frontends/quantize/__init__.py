"""The search for the most int8 that a bound on the error allows."""
