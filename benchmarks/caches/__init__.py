"""Benchmarks of SinkCache and H2OCache."""
