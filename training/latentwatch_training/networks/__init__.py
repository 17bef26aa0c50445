"""The torch networks, and how they are fitted."""
