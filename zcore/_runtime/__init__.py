"""The engine at work: paging, schedules, gradients and writes."""
