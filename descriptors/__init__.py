"""Frozen values that describe a problem. Nothing here computes or compiles."""
