"""Tensors in a file, read and written directly, in aligned blocks and in the background."""
