"""Exchange: moves weights and gradients between ranks, by the schedule or by the served path.

residency, gathers       what is whole on this rank, and how it gets so
reduction                gradients, from whole ones to shards
schedule, history        the fast path
sweeps                   gathers for reads outside a pass
passes, threads          opening and closing passes, and which thread does
publication, served      the path that is always right
sync, edits              changing shards, which all ranks do together
background               an update that goes on after the step has returned
"""
