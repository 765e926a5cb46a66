"""Optional: resuming from checkpoints of earlier format versions."""
