"""Models and graphs for the tests of the importers."""
