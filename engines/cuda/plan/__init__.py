"""Lays a Program out as launches, for one T and N."""
