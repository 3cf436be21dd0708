"""DeepSpeed's JSON as a settings file. DeepSpeed itself is not needed."""
