"""The engine's methods over HTTP and shared memory. Imports no server code."""
