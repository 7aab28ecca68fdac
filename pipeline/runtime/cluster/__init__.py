"""Connecting to Ray, planning its resources, and running Ray Data and Ray Train on it."""
