"""Metrics for MLflow."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from .._core.console.printing import is_main_rank
from .._core.writers.endings import Status
from .._core.writers.points import Point
from .sender import Held
from .tracked import TrackerWriter

_ID_TAG = "dt.id"  # MLflow picks its runs' ids itself, and a kill could come before one is noted down
_EXPERIMENT_ID, _EXPERIMENT_NAME = "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"
_BATCH_METRICS = 1000  # MLflow's limit
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "preempted": "KILLED"}


class _Settings(NamedTuple):
    tracking_uri: str
    experiment: str | None
    experiment_id: str | None
    given_run_id: str | None
    is_active_run: bool  # which the program ends itself
    run_name: str | None
    tags: dict[str, str]


class MlflowWriter(TrackerWriter):
    """Logs to one MLflow run from the main rank, however often the job is restarted.

    If the program has an active run, or ``MLFLOW_RUN_ID`` is set, that run gets the whole history.

    Args:
        directory: The run's folder.
        start_step: The step that the run has resumed at. A ``Checkpointer`` tells it by itself.
        experiment: Its name. The default is that of ``mlflow.set_experiment`` or of MLflow's variables.
        run_name: For a new run.
        tags: Likewise.
        tracking_uri: The default is MLflow's own, such as ``MLFLOW_TRACKING_URI``.
        id: Any text by which the run is found again if the folder is lost.
    """

    _label = "MLflow"

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        start_step: int | None = None,
        experiment: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, object] | None = None,
        tracking_uri: str | None = None,
        id: str | None = None,
    ) -> None:
        try:
            import mlflow
        except ImportError as error:
            raise ImportError("MlflowWriter needs dt-log's [mlflow] extra: pip install mlflow-skinny") from error
        if id is not None and not re.fullmatch(r"[\w ./:=+-]+", id):
            raise ValueError(f"id may hold letters, digits, spaces and ./:=+-_ only, got {id!r}.")
        uri, active = tracking_uri or mlflow.get_tracking_uri(), mlflow.active_run()
        if is_main_rank():
            try:
                mlflow.MlflowClient(uri)  # for a server, this does not connect
            except mlflow.MlflowException as error:
                advice = "Pass tracking_uri=, or set MLFLOW_TRACKING_URI. A database needs the full mlflow package."
                raise ValueError(f"MLflow cannot log to its tracking URI. {advice}") from error
        self._settings = _Settings(
            tracking_uri=uri,
            experiment=experiment or (None if os.environ.get(_EXPERIMENT_ID) else os.environ.get(_EXPERIMENT_NAME)),
            experiment_id=os.environ.get(_EXPERIMENT_ID),  # set_experiment sets it too
            given_run_id=active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID"),
            is_active_run=active is not None,
            run_name=run_name,
            tags={name: str(value) for name, value in (tags or {}).items()},
        )
        super().__init__(directory, start_step, id)

    def _tracker(self, run_id: str) -> _Run:
        return _Run(self._settings, run_id)


class _Run:
    def __init__(self, settings: _Settings, own_id: str) -> None:
        self._settings = settings
        self._own_id = own_id

    def connect(self) -> Held:
        from mlflow import MlflowClient

        settings = self._settings
        client = self._client = MlflowClient(settings.tracking_uri)
        if settings.given_run_id:
            run = client.get_run(settings.given_run_id)
        elif found := client.search_runs([self._experiment_id()], f"tags.`{_ID_TAG}` = '{self._own_id}'"):
            run = found[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags = settings.tags | {_ID_TAG: self._own_id}
            run = client.create_run(self._experiment_id(), tags=tags, run_name=settings.run_name)
        self._run_id = run.info.run_id
        steps = {
            name: {each.step for each in client.get_metric_history(self._run_id, name)} for name in run.data.metrics
        }
        return Held({name: max(steps[name]) for name in steps}, steps)

    def _experiment_id(self) -> str:
        if self._settings.experiment_id and not self._settings.experiment:
            return self._settings.experiment_id
        name = self._settings.experiment or "Default"
        experiment = self._client.get_experiment_by_name(name)
        return str(experiment.experiment_id if experiment else self._client.create_experiment(name))

    def name_for(self, name: str) -> str:
        """MLflow refuses other characters, and names that read as another path, such as "a//b"."""
        parts = re.sub(r"[^\w ./:-]", lambda match: f"_{ord(match[0]):x}_", name.replace("@", "_at_"))[:240].split("/")
        return "/".join(re.sub(r"^\.*$|^\.\.", "_", part) for part in parts)

    def send(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, round(point.time * 1000), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        for start in range(0, len(metrics), _BATCH_METRICS):
            self._client.log_batch(self._run_id, metrics[start : start + _BATCH_METRICS], synchronous=True)

    def finish(self, status: Status) -> None:
        if not self._settings.is_active_run:
            self._client.set_terminated(self._run_id, _STATUSES[status])
