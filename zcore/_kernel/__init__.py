"""The kernel: all that a plugin's author needs to read. It imports nothing else of zcore's.

Start with the first line, and then read only the hook that you implement.

hookspecs, registry                          how a plugin is declared and found
sharding, placement, offload, topology       the four strategies for a model's state
activations                                  the strategy for what a pass saves
transform, observer                          plugins that change a model, or watch its steps
checkpoints                                  the format of what is saved
libraries                                    support for another library's weights and optimizers
sharded, tiers, encoding, axes, limits       what those work with
settings, sizes, paths, errors               what a user types, and is told
"""
