"""The engine, in layers. Each imports only those above it in this list, and docs/architecture.md tells their story.

control      connections, meetings and failure
storage      shards, units, tiers and buffers
exchange     what is gathered, unreduced gradients, the schedule, and the served path
tensor       `PagedTensor` and its operators
divided      tensors of which ranks that share a batch each hold a piece
training     paging in, settling gradients, writes and placement
model        prepare, module hooks and state dicts
optimizer    one updater for each kind of optimizer
engine       the wiring, and the user's handle
"""
