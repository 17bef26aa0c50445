"""The routes that FastAPI answers, by subject."""
