"""Adapters: from the files that people have to one canonical form, and the store that keeps it."""
