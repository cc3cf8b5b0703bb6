"""A chain as a library for C: a header, and an object file whose functions call the entry."""
