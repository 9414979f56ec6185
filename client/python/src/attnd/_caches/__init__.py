"""Caches on a server: their lifetimes, their numbered changes, export and sharding."""
