"""`zcore run`.

command      starts torchrun
rank         what torchrun starts: it installs the patches, and runs the script
patches      have each Accelerator, Trainer and `from_pretrained` use the session's engine
session      launches that engine
roll_call    finds out whether all ranks are loading a model, or only some
"""
