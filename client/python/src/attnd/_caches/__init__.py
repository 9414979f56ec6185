"""Caches on a server: their lives, their numbered changes, export and sharding."""
