"""`explain`, `verify` and reproductions."""
