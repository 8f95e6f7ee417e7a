"""`--batch`: the range of the batch, and making it dynamic where the exporter fixed it."""
