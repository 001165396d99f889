"""Owns the shards and their gradients."""
