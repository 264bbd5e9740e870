"""A multi-tensor call as data, its primitive, and its lowering to custom calls."""
