"""The process around the application: uvicorn, its sockets and its connections."""
