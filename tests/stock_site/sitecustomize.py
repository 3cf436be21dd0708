"""For ranks that train with DDP, to give a test its expected values.

After `destroy_process_group`, DDP's reducer has the last reference to the group. Its destructor holds the GIL while it
joins gloo's threads, which may be waiting for the GIL, and the rank then never exits. One more reference prevents that.
"""

import os

import wrapt

kept = []


def keep_the_group(torch):
    def destroy(*args, **kwargs):
        kept.append(torch.distributed.group.WORLD)
        return stock(*args, **kwargs)

    stock, torch.distributed.destroy_process_group = torch.distributed.destroy_process_group, destroy


if "RANK" in os.environ:
    wrapt.register_post_import_hook(keep_the_group, "torch")
