"""Optimizers: the engine takes over each one's step and state, and leaves the object and its class as they were.

optimizers, binding                  finding an optimizer, and replacing its methods
members                              an optimizer's parameters, each with its weight and its group's options
agreement, scaler                    what the ranks settle before any step
updater                              what a kind of optimizer must do
elementwise, per_tensor, whole       the three kinds, which `kinds` tells apart
joint                                what the first two share: the joint change in which a step is taken
shard_step                           what an offload strategy is given, to run the optimizer's code on shards
owners                               which rank has each tensor's state, under the second kind
stand_ins, snapshots                 running its code on other tensors, and copying its state
"""
