"""Carries requests to a server and waits for their replies. It knows no operation."""
