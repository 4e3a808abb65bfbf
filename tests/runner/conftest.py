"""tests/projects/lab, parsed once. Each run of it gets a database of its own."""

import pytest

from hack.gitserver import read_files
from tests.support import PROJECTS
from tests.support.pods import Project


@pytest.fixture(scope="session")
def parsed_on(postgres_server):
    """The database that the revision's own target names."""
    return postgres_server.create_database()


@pytest.fixture(scope="session")
def lab(tmp_path_factory, dbt, parsed_on):
    project = Project(tmp_path_factory.mktemp("lab"), dbt, {"secret_env": ["API_TOKEN"]})
    return project.upload(read_files(PROJECTS / "lab")).parse({"env": parsed_on.env})


@pytest.fixture
def run(lab, postgres):
    def new(*, variables=None, env=None, request=None, **options):
        private = {"vars": variables or {}, "env": {**postgres.env, **(env or {})}}
        return lab.run(private, request, **options)

    return new
