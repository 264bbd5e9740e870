"""`explain`: which route each leaf takes, and what that costs.

`explanation` builds the report, from the compiled `hlo` and from the `accounting` of XLA's part.
"""
