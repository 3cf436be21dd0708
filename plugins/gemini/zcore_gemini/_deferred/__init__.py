"""Wide tensors, such as logits, that are never made whole: they are computed a few rows at a time when used."""
