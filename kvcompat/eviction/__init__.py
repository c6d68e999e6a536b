"""`SinkCache` and `H2OCache`, which keep to a budget."""
