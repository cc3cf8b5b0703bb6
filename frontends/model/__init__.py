"""Model: trained recurrent layers that run on NumPy arrays, and the files that hold them."""
