"""A cell is the graph of one step. Here are the graph, its operations and the built-in cells."""
