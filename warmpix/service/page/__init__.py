"""The page for trying images and watching the cache."""
