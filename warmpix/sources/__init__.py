"""From what callers pass to a table of where each image's bytes are."""
