"""The layouts of optimizer state that are ours. docs/formats.md describes them."""
