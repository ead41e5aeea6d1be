"""What requests say, and how answers are written."""
