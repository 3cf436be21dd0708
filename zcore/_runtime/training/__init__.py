"""Training: what the engine does when a paged tensor is read or written, and when a gradient arrives or is used.

pager, handed_out                     reading weights
gradients, clipping, loss_scale       gradients, as the user meets them
writer, assignments, initializer      writing weights
placer, rebalancer, memory, periods   placement
activations, stash                    what an activation strategy is shown, and is given
backing, responder, world             the faces that this layer shows to tensors, other ranks and a topology
"""
