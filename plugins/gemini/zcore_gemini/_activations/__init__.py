"""`activations="auto"`: what autograd saves is moved or recomputed, as far as the budget needs."""
