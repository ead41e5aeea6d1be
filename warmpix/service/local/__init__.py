"""The store over an engine in this process. Nothing here knows HTTP."""
