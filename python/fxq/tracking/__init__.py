"""Runs a user's model while noting what it does, and undoes its side effects."""
