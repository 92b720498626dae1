"""The handling that both APIs share: validating a request, reading its uploads and encoding its results."""
