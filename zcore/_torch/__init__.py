"""Every private name of torch's or Python's that zcore uses, and every lasting patch. It knows nothing of the engine.

Importing it checks that they are all there, so an untested torch gives a clear error.
"""

from zcore._torch.check import require_known_torch

require_known_torch()
