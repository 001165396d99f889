"""The side channel, on which ranks check that they do the same thing."""
