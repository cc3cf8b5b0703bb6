"""From a graph to the Program that the engines run: its derivative, its schedule and its buffers."""
