"""Runs a step once at each call, on stand-ins for one row, and gives a Record of what it did.

``observer`` follows any run, and writes a ``script`` of it. ``replay`` only compares a run with the last one's script.
"""
