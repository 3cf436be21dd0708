"""`PagedTensor`: a tensor that has its whole shape and no memory. All that it needs of an engine is a `Backing`."""
