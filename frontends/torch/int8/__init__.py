"""``quantize``, and the int8 modules that it makes."""
