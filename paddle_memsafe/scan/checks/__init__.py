"""What is checked of each sample: its files, and its memory."""
