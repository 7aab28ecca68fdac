"""Damage that is found unaided, scored through the command line."""
