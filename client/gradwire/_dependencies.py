"""The error for a feature whose dependencies are not installed, as many are not with the light `gradwire-client`."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradwire_engine.core.errors import GradwireError

GIVE_URL = "give the URL of a running server (to a command, as --url or GRADWIRE_URL)"
_INSTALL_FULL = (
    "install the full package 'gradwire', which has the server: pip uninstall gradwire-client, then "
    "pip install the repository's folder, its wheel, or its git URL without #subdirectory=client"
)


class MissingPackageError(GradwireError, ModuleNotFoundError):
    """A feature needs a package that is not installed. The message says which package, and how to install it."""

    code = "missing_package"


@contextmanager
def optional_imports(feature: str, *, package: str | None = None, otherwise: str | None = None) -> Iterator[None]:
    """Wrap the imports of an optional feature, so that a missing module raises `MissingPackageError`.

    `package` is what the user should install; the default is the full distribution. `otherwise` tells the user how to
    do without it.
    """
    try:
        yield
    except ModuleNotFoundError as cause:
        if cause.name is None or cause.name.startswith("gradwire"):  # a broken install, which this advice would hide
            raise
        remedy = f"install it with: pip install {package}" if package else _INSTALL_FULL
        alternative = f"{otherwise}, or " if otherwise else ""
        needed = package or "the server's dependencies"
        error = MissingPackageError(f"{feature} needs {needed} (no module named {cause.name!r}); {alternative}{remedy}")
        error.name = cause.name
        raise error from cause
