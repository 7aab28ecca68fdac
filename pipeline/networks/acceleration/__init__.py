"""Making a network quicker on its device."""
