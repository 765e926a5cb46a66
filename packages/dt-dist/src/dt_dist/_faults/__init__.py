"""Optional: ``Preemption``, ``shield_worker``, ``Interval`` and ``Watchdog``."""
