"""The way from a traced call to a kernel. Nothing here is imported by users."""
