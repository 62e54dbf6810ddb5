"""Gene lists and gene sets, matched to the genes of a data set."""
