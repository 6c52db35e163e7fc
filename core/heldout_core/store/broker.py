"""Celery broker for wake-up messages.

Messages have no payload and may be lost; the `tasks` table is the source of truth.
"""

import logging
import sqlite3
import ssl
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing

from celery import Celery
from kombu import Queue
from kombu.transport import sqlalchemy as embedded

from heldout_core.parallel import cpu_count
from heldout_core.settings import Settings
from heldout_core.store.records import TaskRecord
from heldout_core.store.sqlite import LOCK_TIMEOUT_SECONDS, build_url, set_up_file

QUEUES = ("cpu", "gpu")
TASK_NAME = "heldout.work"
# A worker drains its queue after one message, so further messages would have no effect.
MAX_MESSAGES = 64
RETRY_DELAY_SECONDS = 5.0
# A request should not wait for a broker that is down.
REDIS_OPTIONS = {"max_retries": 0, "socket_connect_timeout": 2, "socket_timeout": 2}
# Without options, kombu accepts any certificate. `ssl_*` parameters in the URL replace these, and
# redis-py then verifies by default.
VERIFIED_TLS = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
logger = logging.getLogger(__name__)

# This is only configurable on the class, and the default of 1 s exceeds the duration of a study.
embedded.Transport.polling_interval = 0.03


class Broker:
    def __init__(self, settings: Settings) -> None:
        sqlite_path = settings.home / "broker.sqlite"
        self._sqlite_path = None if settings.broker_url else sqlite_path
        uses_tls = (settings.broker_url or "").startswith("rediss://")
        self._publish_lock = threading.Lock()
        self._retry_at = 0.0
        self.celery = Celery("heldout", set_as_current=False)
        self.celery.conf.update(
            broker_url=settings.broker_url or f"sqla+{build_url(sqlite_path)}",
            broker_use_ssl=VERIFIED_TLS if uses_tls else False,
            broker_transport_options=(
                {"connect_args": {"timeout": LOCK_TIMEOUT_SECONDS}}
                if self._sqlite_path
                else REDIS_OPTIONS
            ),
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            accept_content=["json"],
            task_queues=[Queue(name, routing_key=name) for name in QUEUES],
            task_default_queue="cpu",
            task_ignore_result=True,
            task_publish_retry=False,
            # Together these keep a busy worker from reserving a task that an idle worker could run.
            task_acks_late=True,
            worker_prefetch_multiplier=1,
            worker_enable_remote_control=False,
            worker_redirect_stdouts=False,
        )

    def declare_queues(self) -> None:
        """Declare the embedded queues at startup, since concurrent first declarations conflict."""
        if self._sqlite_path:
            set_up_file(self._sqlite_path)
            with self.celery.connection_for_write() as connection:
                for queue in self.celery.conf.task_queues:
                    queue.declare(channel=connection.default_channel)

    def publish(self, tasks: Iterable[TaskRecord]) -> None:
        """Send wake-up messages for committed tasks.

        If that fails, workers find them by polling.
        """
        message_counts = Counter(task.queue for task in tasks if task.queue in QUEUES)
        max_count = 2 * cpu_count() if self._sqlite_path else MAX_MESSAGES
        with self._publish_lock:
            if time.monotonic() < self._retry_at:
                return
            try:
                for queue, count in message_counts.items():
                    for _ in range(min(count, max_count)):
                        self.celery.send_task(TASK_NAME, queue=queue, ignore_result=True)
            # The tasks are already committed, so no transport error may fail the caller.
            except Exception as error:
                self._retry_at = time.monotonic() + RETRY_DELAY_SECONDS
                logger.warning("The broker is unreachable, so tasks start later (%s)", error)

    def prune(self) -> None:
        """Delete delivered messages, which the embedded transport would keep forever."""
        if self._sqlite_path:
            with (
                closing(
                    sqlite3.connect(self._sqlite_path, timeout=LOCK_TIMEOUT_SECONDS)
                ) as connection,
                connection,
            ):
                connection.execute("DELETE FROM kombu_message WHERE NOT visible")
