"""The job queue in the web server, and its connections to the worker processes."""
