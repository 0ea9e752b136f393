"""Run records: append-only JSON Lines, one file for each rank. docs/records.md describes the format."""
