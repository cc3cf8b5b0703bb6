"""What every floor needs: the exceptions, nests, and a lazy property."""
