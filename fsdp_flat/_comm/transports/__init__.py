"""The ways in which shards and gradients travel."""
