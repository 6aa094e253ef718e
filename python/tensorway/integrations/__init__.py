"""Lets other frameworks select tensorway. Each module imports its own framework; see docs/integrations.md."""
