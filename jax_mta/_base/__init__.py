"""Trees, dtypes, shardings and reporting. It imports no other layer."""
