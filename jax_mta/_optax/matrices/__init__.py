"""Work on the whole matrices of a tree."""
