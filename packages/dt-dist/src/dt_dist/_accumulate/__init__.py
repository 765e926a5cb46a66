"""Optional: ``accumulate``."""
