"""`raydec batch`: answers a file in OpenAI's batch format through a server's HTTP API."""
