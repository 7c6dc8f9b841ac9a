"""From tables and folders to augmented batches."""
