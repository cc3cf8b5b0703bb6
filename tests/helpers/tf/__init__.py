"""Helpers for the tests of the TensorFlow front end."""
