"""The general loop over time, in NumPy, and the TensorArray that it writes into."""
