"""Profilers, log events, and reports made from logs.

The runtime uses `profiler.Profiler`, `records.RunRecord` and `events.EventLog`; the docstring of
`events` shows how they fit together.
"""
