import shutil
from importlib.util import find_spec

import pytest

from benchmarks.private_spark import run_spark

# On tables of a few rows, compiling a statement's code and planning it again at each shuffle cost more than running it.
_SMALL_TABLE_SETTINGS = {
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.constraintPropagation.enabled": "false",
}


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if not find_spec("pyspark") or not shutil.which("java"):
        pytest.skip("Spark needs Java and prmdb[spark]")
    with run_spark(tmp_path_factory.mktemp("spark")) as (session, address):
        for name, value in _SMALL_TABLE_SETTINGS.items():
            session.conf.set(name, value)
        yield session, address


@pytest.fixture
def session(cluster):
    return cluster[0]
