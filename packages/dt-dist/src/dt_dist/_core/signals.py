"""The signals by which schedulers ask a job to stop."""

import signal

DEFAULT_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))
