"""What a program sees of a parameter, in a forward and between steps."""
