"""Tensors of which ranks that share a batch each hold a piece.

Note: divided tensors
A divided tensor has its whole shape, so a model's code computes positions, masks and numbers of heads as it would on
one rank. Each function of torch that meets one looks up a *rule*, which runs it on this rank's piece and says how the
result is cut. A function with no rule, or whose rule does not apply, gets the whole tensor from the other ranks. So a
missing rule costs time and memory, and never the result. All of this happens above autograd, which sees only pieces
and collectives. A tensor may be divided along several axes: rules take them off one at a time.

Note: shares
Every rank of a team has the same loss, and calls backward on it. Each collective's backward is its exact transpose,
so together the ranks compute the gradient of the sum of those losses. What one rank has of a gradient is its *share*,
and the mean of the shares is the plain gradient. The engine takes the mean over all ranks anyway. So no parameter needs
a factor or a reduction of its own, wherever it is used.
"""
