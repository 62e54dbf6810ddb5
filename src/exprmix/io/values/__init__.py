"""Classification of a matrix's values, and the search for raw counts."""
