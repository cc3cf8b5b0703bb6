"""What the CPU's and the GPU's code generators share."""
