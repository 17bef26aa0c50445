"""The Redis keys, connections and scripts that the service and the client share."""
