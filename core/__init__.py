"""The concepts that need no framework: the schema, the field layout, tasks, the model registry and options."""
