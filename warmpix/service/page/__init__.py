"""The pages for trying images, watching the cache and reading the API."""
