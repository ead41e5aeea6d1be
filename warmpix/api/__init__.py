"""What the engine, the client and the service have in common: keys, results and tensors."""
