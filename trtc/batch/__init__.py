"""`--batch`: the range of the batch, and making it free where the exporter fixed it."""
