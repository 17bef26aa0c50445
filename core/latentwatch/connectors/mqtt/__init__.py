"""MQTT: plain topics, JSON and Sparkplug B."""
