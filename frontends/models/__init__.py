"""Model, with its importers, its quantizer and its file format. The public names are those of ``rnnl``."""
