"""Runs a user's NumPy step at every call, and finds the trace of what it did."""
