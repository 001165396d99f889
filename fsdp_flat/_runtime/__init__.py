"""Decides when units are gathered, released and reduced."""
