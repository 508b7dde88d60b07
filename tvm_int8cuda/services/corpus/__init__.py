"""From files of texts to one Parquet file with their vectors."""
