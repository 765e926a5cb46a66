"""Optional: ``capture``."""
