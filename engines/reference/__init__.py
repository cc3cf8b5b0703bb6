"""The last implementation in the list: graphs on float64 NumPy arrays. It is slow, and exists to be compared with."""
