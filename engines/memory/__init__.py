"""Engines, streams and memory: where bytes lie, and in what order work runs."""
