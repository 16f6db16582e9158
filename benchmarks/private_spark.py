"""A private Spark cluster on the loopback interface: a driver, two executor processes and a Connect server."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

LOOPBACK = "127.0.0.1"
# The work is short, so the optimising compiler would cost more than it gains.
_QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


@contextmanager
def run_spark(directory: Path, quick: bool = True, driver_memory: str = "1g") -> Iterator[tuple[Any, str]]:
    """Yield a session and the `sc://` address of its Connect server. Tables are stored in `directory`."""
    from pyspark.sql import SparkSession

    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "spark.driver.bindAddress": LOOPBACK,
        "spark.driver.host": LOOPBACK,
        "spark.driver.memory": driver_memory,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "OFF",
        "spark.master.rest.enabled": "false",
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": LOOPBACK,
        "spark.connect.grpc.binding.port": str(port),
        "spark.local.dir": str(directory / "local"),
        "spark.sql.warehouse.dir": str(directory / "warehouse"),
        "spark.sql.shuffle.partitions": "2",
        "spark.locality.wait": "0",
        # The SQL parser's cache is unbounded by default. This flushes it at 30% of the driver's memory.
        "spark.sql.parser.manageParserCaches": "true",
        "spark.sql.parser.parserDfaCacheFlushRatio": "30",
    }
    if quick:
        settings |= {f"spark.{component}.extraJavaOptions": _QUICK_JVM for component in ("driver", "executor")}
    environment = {"SPARK_LOCAL_IP": LOOPBACK, "SPARK_LOCAL_HOSTNAME": LOOPBACK, "SPARK_WORKER_DIR": str(directory)}
    with mock.patch.dict(os.environ, environment):
        session = SparkSession.builder.master("local-cluster[2,1,1024]").config(map=settings).getOrCreate()
    try:
        yield session, f"sc://{LOOPBACK}:{port}"
    finally:
        session.stop()
