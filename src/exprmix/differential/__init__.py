"""Differences between conditions in abundance, activity and expression."""
