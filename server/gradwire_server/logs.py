"""The log: a line of JSON for each event, so that no caller's text can forge another."""

import json
import logging
import sys
from datetime import UTC, datetime

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "color_message", "websocket"}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        line |= {key: value for key, value in vars(record).items() if key not in _STANDARD and value is not None}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_to_stdout(level: str) -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Json())
    # Below warnings, uvicorn logs a WebSocket's query, where a caller may have put a key.
    for name, least in (("gradwire", level), ("uvicorn", "error" if level == "error" else "warning")):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(least.upper())
