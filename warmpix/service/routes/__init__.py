"""The API's routes, and their description."""
