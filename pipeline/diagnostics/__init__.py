"""The checks of `scorepipe doctor`."""
