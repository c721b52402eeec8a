from tests.helpers.imports import workspace  # noqa: F401
