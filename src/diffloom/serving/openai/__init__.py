"""The routes and request bodies of the OpenAI image and video APIs."""
