"""Decoding and encoding image files, with their metadata."""
