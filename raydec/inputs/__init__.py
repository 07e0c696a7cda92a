"""The one path from a request to engine input, shared by the HTTP API and the Python API. It knows no wire format."""
