"""The default checkpoint format, and `zcore export`. docs/checkpoints.md describes its files.

format, series, objects         what the engine's methods do
save, share                     saving
load, load_model, weights       loading
reader, export, adapters        reading with no engine
tree, classes                   Python values as JSON
drafts, manifest, tensorfile    the files
places, remote                  where they are
"""
