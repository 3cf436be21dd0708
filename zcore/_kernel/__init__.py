"""The kernel: all that a plugin's author needs to read. It imports nothing else of zcore's.

hookspecs, registry                          how a plugin is declared and found
sharding, placement, offload, topology       the four strategies for a model's state
activations                                  and the one for what a pass saves
transform, checkpoints                       the two other things that a plugin can provide
sharded, tiers, limits                       what those work with
settings, sizes, paths, errors               what a user types, and is told
"""
