"""The routes and request bodies of the AUTOMATIC1111 (A1111) web UI API."""
