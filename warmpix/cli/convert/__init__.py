"""`warmpix decode`: converts files, folders and tar shards, with no server."""
