"""Faces for models and frameworks. They run on the primitives, and import a framework only when used."""
