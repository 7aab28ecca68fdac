"""Files, leases and Parquet, on a local disk or an object store."""
