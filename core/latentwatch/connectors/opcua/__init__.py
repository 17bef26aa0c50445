"""OPC UA: a subscription to the nodes of a mapping."""
