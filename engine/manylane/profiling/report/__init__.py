"""From JSON-lines logs to tables, traces and pages, in bounded memory."""
