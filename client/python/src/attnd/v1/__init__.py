"""The wire messages, generated from proto/attnd/v1 when the package is built."""
