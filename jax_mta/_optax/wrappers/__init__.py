"""What goes around an optimizer, or before or after it in a chain."""
