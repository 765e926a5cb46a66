"""Optional: ``KeyedNoise``."""
