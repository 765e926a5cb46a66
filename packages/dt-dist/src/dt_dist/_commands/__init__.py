"""Optional: the ``dt-dist`` command."""
