"""Callers' tensors and options, as arrays and values that a request can hold."""
