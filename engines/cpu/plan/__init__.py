"""Lays a Program out as records: its memory, its division among threads, and its launches."""
