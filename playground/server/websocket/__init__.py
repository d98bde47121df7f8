"""The `/predictws` websocket."""
