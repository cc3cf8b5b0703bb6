"""Runs a step once at each call, on stand-ins for one row, and gives a Record of what it did."""
