from tests.cli.conftest import stepwell  # noqa: F401
