"""What a worker does with a batch of rows, for each job."""
