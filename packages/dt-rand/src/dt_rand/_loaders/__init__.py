"""Optional: ``step_loader``, ``StepSampler``, ``Mixture`` and ``ResumableLoader``."""
