"""The folder that `warmpix run` puts on `PYTHONPATH`. It must hold no other module."""
