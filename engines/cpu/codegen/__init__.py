"""Emitters of LLVM vector IR. They are imported only when the disk cache lacks a kernel."""
