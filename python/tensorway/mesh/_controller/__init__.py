"""The process that runs the user's program and issues commands. It names worker code only by path."""
