"""Pure functions from measurements, records or log text to findings."""
