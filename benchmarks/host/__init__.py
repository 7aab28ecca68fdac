"""What a GPU would wait for."""
