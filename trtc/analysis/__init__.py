"""What is known of every value without running the model."""
