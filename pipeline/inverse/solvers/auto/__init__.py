"""The default solver, and the methods that it chooses among."""
