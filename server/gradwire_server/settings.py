"""How a server is set up. Each setting is also a `GRADWIRE_*` variable."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GRADWIRE_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    data: Path = Path("gradwire-data")
    threads: PositiveInt | None = None
    linger: Annotated[float, Field(ge=0, le=0.1)] = 0.0005
    """Seconds for which the server polls, and does not sleep, between the calls of a hot loop on the channel."""
