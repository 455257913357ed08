"""Readers of quantised checkpoints. Each gives one block of one matrix as a `Quantized`."""
