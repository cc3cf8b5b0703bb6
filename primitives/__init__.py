"""Primitive descriptors, primitives and reorders: choosing, checking and running, with no arithmetic."""
