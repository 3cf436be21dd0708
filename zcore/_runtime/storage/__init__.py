"""Storage: this rank's shards, the units that they form, and the tiers where they lie."""
