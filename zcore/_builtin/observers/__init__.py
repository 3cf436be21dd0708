"""The observers that every engine has: the report, ranges for torch's profiler, and the log."""
