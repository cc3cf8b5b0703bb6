"""The binary interface between Python and the compiled code: records, their images, and calls."""
