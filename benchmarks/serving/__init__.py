"""What a whole request and a real event cost, against the last release."""
