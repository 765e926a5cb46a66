"""Optional: ``save``, ``load``, ``verify`` and ``load_weights``."""
