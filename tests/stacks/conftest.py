from tests.stacks.fixtures import index, offline, project, zero3  # noqa: F401
