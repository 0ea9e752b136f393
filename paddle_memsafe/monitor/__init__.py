"""Records a run as it goes, and diagnoses it."""
