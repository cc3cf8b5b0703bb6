"""From another framework's layers or files to a Model."""
