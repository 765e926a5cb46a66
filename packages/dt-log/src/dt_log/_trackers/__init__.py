"""Optional: ``WandbWriter`` and ``MlflowWriter``."""
