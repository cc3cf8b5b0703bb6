"""Object files for other programs to link: kernels for several instruction sets, their records and their weights."""
