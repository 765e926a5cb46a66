"""Optional: ``dt-ckpt check`` and ``dt-ckpt compare``.

Both start the user's command with a hook (``runs.py``, ``startup.py``), and read what a probe within it has written
(``probe.py``, ``records.py``). The first step whose weights differ is run again under ``operations.py``, and
``first_difference.py`` explains it. What runs within the script imports only torch and this folder.
"""
