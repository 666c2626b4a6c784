"""Prints docs/ops.md from the ops themselves: `make reference`."""

import itertools

from gradwire_engine.graph.catalogue import entries


def page() -> str:
    lines = [
        "# Op reference",
        "",
        "Generated from the ops by `make reference`. Each is a node's `op`, a function in formulas, and `gw.NAME` in",
        "Python; layers are in `gw.nn`, and cannot stand in formulas. A JSON node lists the positional arguments in",
        "`inputs` and has the keywords as fields. `=...` marks an attribute that has no default.",
    ]
    for topic, group in itertools.groupby(entries(), lambda entry: entry.topic):
        title, _, remarks = topic.partition(". ")
        lines += ["", f"## {title.rstrip('.')}", *(["", remarks] if remarks else []), ""]
        lines += ["| Form | Meaning | Other spellings |", "|---|---|---|"]
        for entry in group:
            cells = [f"`{entry.form}`", " ".join(entry.description.split()), ", ".join(entry.spellings[1:])]
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
