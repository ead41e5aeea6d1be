"""Key, look up, decode the misses, store, hand out."""
