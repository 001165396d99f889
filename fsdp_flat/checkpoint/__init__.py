"""State dicts of sharded models."""
