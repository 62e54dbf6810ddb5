"""The reader of delimited text and spreadsheets."""
