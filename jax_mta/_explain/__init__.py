"""`explain`: which route each leaf takes, and what that costs.

`explanation` builds the report, from what the lowering has recorded and from the compiled `hlo`.
"""
