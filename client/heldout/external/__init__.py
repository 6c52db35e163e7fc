"""Fitting the user's own estimators for a run. Only `registry` is imported with the client."""
