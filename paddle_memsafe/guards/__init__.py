"""Bounded stand-ins for work that stock does in unbounded memory. Pure array code."""
