"""Findings and records as terminal text, JSON and HTML."""
