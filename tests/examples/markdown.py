"""The Python of a page."""

import re


def python_of(markdown):
    """The blocks as one program, on their own line numbers, so that a traceback names the place."""
    lines, indent = [], None
    for line in markdown.splitlines():
        if line.strip().startswith("```"):
            indent = line.index("`") if re.match(r"```py(thon)?\b", line.strip()) else None
            lines.append("")
        else:
            lines.append("" if indent is None else line[indent:])
    return "\n".join(lines)
