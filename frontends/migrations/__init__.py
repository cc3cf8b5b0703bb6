"""All that reads the pickles of an earlier release."""
