"""What the trainers' adapters have in common. Nothing here knows one trainer from another."""
