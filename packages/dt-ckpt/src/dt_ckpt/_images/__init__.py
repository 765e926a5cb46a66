"""Optional: ``pack_images``."""
