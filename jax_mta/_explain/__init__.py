"""`explain`: which route each leaf took, and what it costs."""
