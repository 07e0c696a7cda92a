"""The router deployment, which takes HTTP requests and dispatches them to replicas."""
