"""Read MQTT brokers and OPC UA servers, and pass their readings on to a service."""
