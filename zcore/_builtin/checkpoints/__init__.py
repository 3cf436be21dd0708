"""The default checkpoint format, and `zcore export`. docs/checkpoints.md describes its files.

format, save, load, objects     what `engine.save` and `engine.load` do
reader, export                  reading with no engine
tree, classes                   Python values as JSON
folder, manifest, tensorfile    the files
"""
