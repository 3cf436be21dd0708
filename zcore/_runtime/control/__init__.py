"""Control: how the ranks find each other, agree on what comes next, and fail together. It knows no tensors."""
