"""What the norm families share."""
