"""What stands between a connection and the routes. app.py gives the order."""
