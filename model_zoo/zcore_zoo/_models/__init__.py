"""Models that the ordinary loop trains, each with and without activation checkpointing."""
