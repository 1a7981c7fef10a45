"""Getting data ready: `prepare`, `audit` and the sample data."""
