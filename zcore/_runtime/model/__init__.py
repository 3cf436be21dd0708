"""Models: `engine.prepare`, and the hooks that it leaves on each module.

survey, grouping, precision, refusals    what a model's units will be, worked out without touching it
prepare, sharder                         sharding it
late_precision                           the precision that the next one gets
calls, native, compiled, graph_hooks     following its forward passes
looping                                  keeping its weights gathered while it generates
models, mixed_dtypes                     keeping its hooks and its layers' dtypes in order
state_dict, wrappers                     its state dicts, copies and pickles
"""
