"""What jobs store: result rows, their schemas, and the record of an output folder."""
