"""What every HTTP request passes through: API keys, access checks, the request log and error responses."""
