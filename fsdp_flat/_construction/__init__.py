"""Turns a module into units."""
