"""The shipped `.pat` rules, one topic a file."""
