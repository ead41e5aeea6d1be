"""`--workers`: processes that serve HTTP, and the engine's process behind them."""
