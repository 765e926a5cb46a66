"""Optional: ``download`` and ``load_url``."""
