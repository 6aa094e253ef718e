"""The processes that hold the shards and run the commands."""
