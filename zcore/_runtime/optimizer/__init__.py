"""Optimizers: the engine takes over each one's step and state, and leaves the object and its class as they were.

optimizers, binding                  finding an optimizer, and standing in for its methods
agreement, scaler                    what the ranks settle before any step
updater                              what a kind of optimizer must do
elementwise, per_tensor, whole       the three kinds, which `kinds` tells apart
stand_ins, snapshots                 running its code on other tensors, and copying its state
"""
